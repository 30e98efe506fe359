"""A jitted function follows the Python state that it reads, however that is held."""

import argparse
import array
import collections
import configparser
import contextlib
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import enum
import functools
import gc
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import attrs
import numpy as np
import pytest
from support import ROOT, run

import ext

WAYS = {}


def way(make):
    """`make` gives a function that reads a number, which starts as 2, and one that sets it."""
    WAYS[make.__name__] = make
    return make


class Box:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)


def setter(owner, name="k"):
    return functools.partial(setattr, owner, name)


def item_setter(owner, key="k"):
    return functools.partial(operator.setitem, owner, key)


def module(source):
    made = types.ModuleType("settings")
    exec(source, vars(made))
    return made


def attribute(make, read=lambda owner: owner.k):
    def build():
        owner = make()
        return lambda: read(owner), setter(owner)

    return build


def item(make, read, key="k"):
    def build():
        owner = make()
        return lambda: read(owner), item_setter(owner, key)

    return build


@dataclasses.dataclass
class Data:
    k: float = 2


@dataclasses.dataclass(slots=True)
class SlottedData:
    k: float = 2


@attrs.define
class Attrs:
    k: float = 2


class Slotted:
    __slots__ = ("k",)

    def __init__(self):
        self.k = 2


class Dunders(Box):
    def __call__(self):
        return self.k

    def __getitem__(self, key):
        return self.k

    def __len__(self):
        return self.k

    def __iter__(self):
        yield self.k

    def __rmul__(self, other):
        return other * self.k

    def __enter__(self):
        return self.k

    def __exit__(self, *error):
        pass

    @property
    def derived(self):
        return self.k


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name.removeprefix("my_"))


def entered(manager):
    with manager as value:
        return value


def matched(data):
    match data:
        case Data(k):
            return k


def local():
    made = threading.local()
    made.k = 2
    return made


WAYS |= {
    "instance": attribute(lambda: Box(k=2)),
    "class_attribute": attribute(lambda: type("Settings", (), {"k": 2})),
    "shadowed_class_attribute": attribute(lambda: type("Settings", (), {"k": 2})()),
    "module_attribute": attribute(lambda: module("k = 2")),
    "helper_global": attribute(lambda: module("k = 2\ndef get(): return k"), lambda owner: owner.get()),
    "globals_call": attribute(lambda: module("k = 2\ndef get(): return globals()['k']"), lambda owner: owner.get()),
    "evaluated": attribute(lambda: module("k = 2\ndef get(): return eval('k')"), lambda owner: owner.get()),
    "function_attribute": attribute(lambda: module("def f(): pass\nf.k = 2").f),
    "dataclass": attribute(Data),
    "slotted_dataclass": attribute(SlottedData),
    "asdict": attribute(Data, lambda owner: sum(dataclasses.asdict(owner).values())),
    "replaced_dataclass": attribute(Data, lambda owner: dataclasses.astuple(dataclasses.replace(owner))[0]),
    "match": attribute(Data, matched),
    "attrs": attribute(Attrs),
    "slots": attribute(Slotted),
    "namespace": attribute(lambda: types.SimpleNamespace(k=2)),
    "argparse": attribute(lambda: argparse.Namespace(k=2)),
    "thread_local": attribute(local),
    "attribute_dict": attribute(lambda: AttributeDict(k=2)),
    "getattr_string": attribute(lambda: Box(k=2), lambda owner: getattr(owner, "k", 0)),
    "getattr_default": attribute(Box, lambda owner: getattr(owner, "k", 2)),
    "getattr_computed": attribute(lambda: Box(k=2), lambda owner: getattr(owner, "K".lower())),
    "getattr_computed_default": attribute(Box, lambda owner: getattr(owner, "K".lower(), 2)),
    "hasattr": attribute(Box, lambda owner: owner.k if hasattr(owner, "k") else 2),
    "vars": attribute(lambda: Box(k=2), lambda owner: sum(vars(owner).values())),
    "instance_dict": attribute(lambda: Box(k=2), lambda owner: owner.__dict__["k"]),
    "attrgetter": attribute(lambda: Box(k=2), operator.attrgetter("k")),
    "format": attribute(lambda: Box(k=2), lambda owner: int("{it.k}".format(it=owner))),  # noqa: UP032
    "repr": attribute(lambda: types.SimpleNamespace(k=2), lambda owner: int(repr(owner)[-2])),
    "copied": attribute(lambda: Box(k=2), lambda owner: copy.deepcopy(owner).k),
    "dunder_getattr": attribute(lambda: Box(k=2), lambda owner: Forwarding(owner).my_k),
    "call": attribute(lambda: Dunders(k=2), lambda owner: owner()),
    "getitem": attribute(lambda: Dunders(k=2), lambda owner: owner[0]),
    "len": attribute(lambda: Dunders(k=2), len),
    "iter": attribute(lambda: Dunders(k=2), sum),
    "operator": attribute(lambda: Dunders(k=2), lambda owner: 1 * owner),
    "with": attribute(lambda: Dunders(k=2), entered),
    "property": attribute(lambda: Dunders(k=2), lambda owner: owner.derived),
    "dict": item(lambda: {"k": 2}, lambda owner: owner["k"]),
    "dict_get": item(dict, lambda owner: owner.get("k", 2)),
    "dict_in": item(dict, lambda owner: 2 if "k" not in owner else max(owner.values())),
    "keywords": item(lambda: {"k": 2}, lambda owner: (lambda k: k)(**owner)),
    "ordered_dict": item(lambda: collections.OrderedDict(k=2), lambda owner: owner["k"]),
    "defaultdict": item(lambda: collections.defaultdict(lambda: 2), lambda owner: owner["k"]),
    "counter": item(lambda: collections.Counter(k=2), lambda owner: owner.total()),
    "chain_map": item(lambda: collections.ChainMap({}, {"k": 2}), lambda owner: owner["k"]),
    "user_dict": item(lambda: collections.UserDict(k=2), lambda owner: owner["k"]),
    "list": item(lambda: [2], lambda owner: owner[0], 0),
    "long_list": item(lambda: [2] * 5000, lambda owner: owner[-1], -1),
    "deque": item(lambda: collections.deque([2]), lambda owner: owner[0], 0),
    "bytearray": item(lambda: bytearray([2]), lambda owner: owner[0], 0),
    "array": item(lambda: array.array("f", [2]), lambda owner: owner[0], 0),
    "numpy_item": item(lambda: np.float32([2]), lambda owner: float(owner[0]), 0),
    "numpy_upload": item(lambda: np.float32([2]), ext.asarray, 0),
    "numpy_function": item(lambda: np.float32([2]), lambda owner: float(np.mean(owner)), 0),
    "numpy_record": item(lambda: np.array([(2,)], [("k", "f4")])[0], lambda owner: float(owner["k"])),
    "numpy_objects": item(lambda: np.array([2], object), lambda owner: owner[0], 0),
}


@way
def closure():
    k = 2

    def change(value):
        nonlocal k
        k = value

    return lambda: sum(k for _ in range(1)), change


@way
def constant_key():
    config = {"model": {"k": 2}}
    return lambda: config["model"]["k"], item_setter(config["model"])


@way
def absent_key():
    config = {}
    return lambda: config.get("k", 2), item_setter(config)


@way
def inherited():
    class Base:
        def forward(self):
            return self.k

    class Child(Base):
        def forward(self):
            return super().forward()

    child = Child()
    child.k = 2
    return child.forward, setter(child)


@way
def base_class_attribute():
    base = type("Base", (), {"k": 2})
    child = type("Child", (base,), {})()
    return lambda: child.k, setter(base)


@way
def class_method():
    cls = type("Settings", (), {"k": 2, "get": classmethod(lambda cls: cls.k)})
    return cls.get, setter(cls)


@way
def metaclass():
    meta = type("Meta", (type,), {"k": 2})
    cls = meta("Settings", (), {})
    return lambda: cls.k, setter(meta)


@way
def swapped_class():
    owner = type("Two", (), {"k": 2})()
    return lambda: owner.k, lambda k: setattr(owner, "__class__", type("Other", (), {"k": k}))


@way
def descriptor():
    class Setting:
        stored = 2

        def __get__(self, instance, owner):
            return self.stored

    setting = Setting()
    owner = type("Owner", (), {"k": setting})()
    return lambda: owner.k, setter(setting, "stored")


@way
def cached_property():
    class Owner:
        base = 2

        @functools.cached_property
        def k(self):
            return self.base

    def change(k):
        owner.base = k
        del owner.k

    owner = Owner()
    return lambda: owner.k, change


@way
def cleared_cache():
    box = Box(k=2)
    get = functools.lru_cache(lambda: box.k)

    def change(k):
        box.k = k
        get.cache_clear()

    return get, change


@way
def cached_singleton():
    get = functools.lru_cache(lambda: Box(k=2))
    return lambda: get().k, setter(get())


@way
def replaced_method():
    cls = type("Owner", (), {"get": lambda self: 2})
    owner = cls()
    return lambda: owner.get(), lambda k: setattr(cls, "get", lambda self: k)


@way
def method_on_instance():
    owner = type("Owner", (), {"get": lambda self: 2})()
    return lambda: owner.get(), lambda k: setattr(owner, "get", lambda: k)


@way
def replaced_special_method():
    cls = type("Owner", (), {"__call__": lambda self: 2})
    return cls(), lambda k: setattr(cls, "__call__", lambda self: k)


@way
def overridden_special_method():
    cls = type("Child", (Dunders,), {})
    return cls(k=2), lambda k: setattr(cls, "__call__", lambda self: k)


@way
def replaced_code():
    get = eval("lambda: 2")
    return get, lambda k: setattr(get, "__code__", eval(f"lambda: {k}").__code__)


@way
def default():
    def get(k=2):
        return k

    return get, lambda k: setattr(get, "__defaults__", (k,))


@way
def keyword_default():
    def get(*, k=2):
        return k

    return get, item_setter(get.__kwdefaults__)


@way
def mutable_default():
    box = Box(k=2)
    return lambda box=box: box.k, setter(box)


@way
def partial():
    get = functools.partial(lambda k: k, k=2)
    return get, item_setter(get.keywords)


@way
def builtin_method():
    config = {"k": 2}
    return functools.partial(config.get, "k"), item_setter(config)


@way
def read_only_view():
    config = {"k": 2}
    view = types.MappingProxyType(config)
    return lambda: view["k"], item_setter(config)


@way
def dict_values():
    config = {"k": 2}
    return functools.partial(sum, config.values()), item_setter(config)


@way
def named_tuple():
    pair = collections.namedtuple("Pair", "box other")(Box(k=2), 0)
    return lambda: pair.box.k, setter(pair.box)


@way
def membership():
    chosen = {2}
    return lambda: max(k for k in range(9) if k in chosen), chosen.add


@way
def appended():
    values = [2]
    return lambda: values[-1], values.append


@way
def enumeration():
    mode = enum.Enum("Mode", {"A": 2, "B": 3, "C": 5})
    box = Box(mode=mode.A)
    return lambda: box.mode.value, lambda k: setattr(box, "mode", mode(k))


@way
def numpy_scalar():
    box = Box(k=np.float32(2))
    return lambda: box.k, lambda k: setattr(box, "k", np.float32(k))


@way
def numpy_shape():
    box = Box(data=np.zeros(2))
    return lambda: box.data.shape[0], lambda k: setattr(box, "data", np.zeros(k))


@way
def tensor():
    box = Box(k=ext.asarray([2.0]))
    return lambda: box.k, lambda k: setattr(box, "k", ext.asarray([float(k)]))


@way
def environment():
    return lambda: int(os.environ.get("EXT_TEST_K", 2)), lambda k: os.environ.update(EXT_TEST_K=str(k))


@way
def getenv():
    return lambda: int(os.getenv("EXT_TEST_K", 2)), lambda k: os.environ.update(EXT_TEST_K=str(k))


@way
def context_variable():
    variable = contextvars.ContextVar("k", default=2)
    return variable.get, variable.set


@way
def config_parser():
    parser = configparser.ConfigParser()
    parser["model"] = {"k": "2"}
    return lambda: parser.getint("model", "k"), lambda k: parser.set("model", "k", str(k))


@way
def c_value():
    k = ctypes.c_int(2)
    return lambda: k.value, setter(k, "value")


@way
def weak_reference():
    box = Box(k=2)
    reference = weakref.ref(box)
    return lambda: reference().k, setter(box)


@way
def weak_proxy():
    box = Box(k=2)
    proxy = weakref.proxy(box)
    return lambda: proxy.k, setter(box)


@way
def context_manager():
    box = Box(k=2)
    manager = contextlib.contextmanager(lambda: (yield box.k))
    return lambda: entered(manager()), setter(box)


@way
def single_dispatch():
    get = functools.singledispatch(lambda _: 2)
    return lambda: get(0), lambda k: get.register(int, lambda _: k)


@way
def local_import():
    def get():
        import ext_test_settings

        return ext_test_settings.k

    sys.modules["ext_test_settings"] = settings = module("k = 2")
    return get, setter(settings)


@way
def library_attribute():
    math.ext_test_k = 2
    return lambda: math.ext_test_k, setter(math, "ext_test_k")


@way
def logging_level():
    logger = logging.Logger("model", 2)
    return lambda: logger.getEffectiveLevel(), logger.setLevel


@way
def inner_jit():
    box = Box(k=2)
    inner = ext.jit(lambda x: x * box.k)
    return lambda: inner(ext.ones(1)), setter(box)


@way
def backward_rule():
    box = Box(k=2)

    @ext.extension(autodiff=True, name=f"test.guards{next(NUMBERS)}")
    class Ops:
        @staticmethod
        def same(x: ext.FloatTensor) -> ext.FloatTensor:
            return x * 1

    ext.backward(Ops.same)(lambda grad: {"x": grad * box.k})
    return lambda: ext.grad(lambda x: ext.sum(Ops.same(x)))(ext.ones(1)), setter(box)


NUMBERS = itertools.count()


@pytest.fixture
def tidy():
    yield
    os.environ.pop("EXT_TEST_K", None)
    sys.modules.pop("ext_test_settings", None)
    vars(math).pop("ext_test_k", None)


def scaling(read):
    """A jitted product with what `read` gives, and a list with an item for each time that its Python ran."""
    runs = []

    def scale(x):
        runs.append(None)
        return x * read()

    return ext.jit(scale), runs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WAYS)
def test_a_setting_is_followed_and_replayed_while_it_stays(name, tidy):
    read, change = WAYS[name]()
    (scale, runs), x = scaling(read), ext.ones(1)
    for k in (2, 3, 5):
        if k != 2:
            change(k)
        assert [scale(x).item() for _ in range(2)] == [k, k]
        before = len(runs)
        assert (scale(x).item(), (x * read()).item(), len(runs)) == (k, k, before)


def test_numpys_error_settings_are_compared_by_value():
    def read():
        with np.errstate(over="ignore"):
            return getattr(Box(k=2), "K".lower()) + (np.geterr()["divide"] == "raise")

    (scale, runs), x, found = scaling(read), ext.ones(1), []
    for setting in ("warn", "warn", "raise", "raise"):
        with np.errstate(divide=setting):
            found.append(scale(x).item())
    assert (found, len(runs)) == ([2, 2, 3, 3], 2)


@pytest.mark.slow
def test_a_frozen_closure_is_followed_and_stays_frozen():
    """It searches the whole heap, so it runs in a process that has not loaded PyTorch or JAX."""
    code = "from graph.test_guards import follow_a_frozen_closure as f; f()"
    run(sys.executable, "-W", "error:jit", "-c", code, env={"PYTHONPATH": ROOT / "tests"})


def follow_a_frozen_closure():
    read, change = backward_rule()
    (scale, runs), x = scaling(read), ext.ones(1)
    gc.freeze()
    try:
        backward_rule()  # a closure of the same code, which the collector does list
        frozen = gc.get_freeze_count()
        assert [scale(x).item() for _ in range(2)] == [2, 2]
        change(3)
        assert scale(x).item() == 3
        before = len(runs)
        assert (scale(x).item(), len(runs)) == (3, before)
        assert 0 < gc.get_freeze_count() <= frozen
    finally:
        gc.unfreeze()


def counter():
    box = Box(n=0)

    def advance():
        box.n += 1
        return box.n

    return advance


def toggle():
    on = False

    def advance():
        nonlocal on
        on = not on
        return float(on)

    return advance


def growing():
    seen = []

    def size():
        return len(seen)

    return lambda: seen.append(0) or size()


def warm_up():
    state = {"step": 0}

    def advance():
        state["step"] = min(state["step"] + 1, 3)
        return state["step"]

    return advance


def lazy():
    box = Box()

    def advance():
        if hasattr(box, "ready"):
            return 2
        box.ready = True
        return 1

    return advance


def global_random():
    random.seed(0)
    return lambda: random.random()


def global_numpy_random():
    np.random.seed(0)
    return lambda: np.random.rand()


def in_place():
    total = np.zeros(1)
    return lambda: float(np.add(total, 1, out=total)[0])


MOVING = {
    **{make.__name__: make for make in (counter, toggle, growing, warm_up, lazy, global_random, global_numpy_random)},
    "in_place": in_place,
    "global": lambda: module("n = 0\ndef advance():\n    global n\n    n += 1\n    return n").advance,
    "pop": lambda: list(range(9)).pop,
    "popleft": lambda: collections.deque(range(9)).popleft,
    "count": lambda: functools.partial(next, itertools.count()),
    "cycle": lambda: itertools.cycle([1, 2, 3]).__next__,
    "list_iterator": lambda: functools.partial(next, iter(list(range(9)))),
    "generator": lambda: functools.partial(next, (n for n in range(9))),
    "random": lambda: random.Random(0).random,
    "numpy_generator": lambda: np.random.default_rng(0).random,
    "random_state": lambda: np.random.RandomState(0).rand,
    "stream": lambda: lambda file=io.StringIO("123456789"): int(file.read(1)),  # noqa: B008
}


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("name", MOVING)
def test_a_call_that_changes_what_it_reads_is_not_replayed(name):
    read, x = MOVING[name](), ext.ones(1)
    expected = [(x * read()).item() for _ in range(6)]
    scale, _ = scaling(MOVING[name]())
    assert [scale(x).item() for _ in range(6)] == expected


def test_state_that_never_settles_is_named():
    scale, _ = scaling(counter())
    with pytest.warns(UserWarning, match=r"scale again on every call, because it changes box\.n"):
        assert [scale(ext.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    box = Box(rate=0)
    scale, _ = scaling(lambda: box.rate)
    with pytest.warns(UserWarning, match=r"box\.rate keeps changing"):
        for box.rate in range(4):
            scale(ext.ones(1))


@pytest.mark.filterwarnings("ignore:jit")
def test_replays_begin_when_a_long_warm_up_ends():
    box = Box(step=0)

    def advance():
        box.step = min(box.step + 1, 30)
        return box.step

    scale, runs = scaling(advance)
    assert [scale(ext.ones(1)).item() for _ in range(80)] == [min(n + 1, 30) for n in range(80)]
    assert len(runs) < 60


def test_guards_keep_no_model_alive():
    class Model:
        def __init__(self):
            self.k, self.get, self.again = 2, lambda: self.k, self.method

        def method(self):
            return self.k

        @ext.jit
        def __call__(self, x):
            return x * self.get() * self.again()

    model = Model()
    assert [model(ext.ones(1)).item() for _ in range(2)] == [4, 4]
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def in_thread():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()
    return 1


STREAM, LARGE = itertools.count(), np.zeros((1 << 24) + 1, np.uint8)


@pytest.mark.parametrize(
    ("read", "named"),
    [
        (lambda: time.time(), r"time\.time\(\)"),
        (lambda: np.random.default_rng().random(), r"urandom\(\)"),
        (lambda: os.path.exists("flag"), r"stat\(\)|exists\(\)"),
        (lambda: next(STREAM), "STREAM, of type count"),
        (lambda: int(LARGE[0]), "LARGE, a writeable array"),
        (in_thread, "thread"),
    ],
)
def test_what_cannot_be_watched_is_named_once_and_never_replayed(read, named):
    scale, runs = scaling(read)
    with pytest.warns(UserWarning, match=f"cannot watch .*({named})") as caught:
        for _ in range(4):
            scale(ext.ones(1))
    assert (len(runs), len(caught), caught[0].filename) == (4, 1, __file__)


@pytest.mark.filterwarnings("error")
def test_state_that_is_not_read_may_change(capsys):
    logger, lock = logging.getLogger("test_guards"), threading.Lock()
    trainer = Box(k=2, epoch=0, history=[], batches=iter(range(9)), state={"k": 3, "epoch": 0}, data=LARGE)

    def read():
        logger.warning("tracing")
        print("tracing")
        with lock, warnings.catch_warnings():
            return trainer.k * trainer.state["k"] * trainer.data.ndim * int(np.random.default_rng(0).integers(1, 2))

    read()  # NumPy fills its caches
    scale, runs = scaling(read)
    for trainer.epoch in range(5):
        trainer.history.append(scale(ext.ones(1)).item())
        trainer.state["epoch"] = next(trainer.batches)
    assert (trainer.history, len(runs)) == ([6] * 5, 1)


def test_a_profiler_goes_on_after_a_trace():
    def afterwards():
        pass

    box = Box(k=2)
    scale, _ = scaling(lambda: box.k)
    with cProfile.Profile() as profile:
        scale(ext.ones(1))
        afterwards()
    box.k = 3
    assert scale(ext.ones(1)).item() == 3
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]
