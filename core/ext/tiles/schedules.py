def rivals_a_library(*a):
    return False
