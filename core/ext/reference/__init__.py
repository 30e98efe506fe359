"""The backends that come with the core: `ndarray`, the oracle and debugger, and `meta`, which has only shapes."""
