"""Weights as the safetensors and gguf packages write them, and as `save` does."""

import json
import os
import struct

import gguf
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Kind
from support import python

import ext
from ext import dtypes
from ext.errors import FileError, InvalidArgument, Unsupported
from ext.quant import dequantize, load, quantize, save

PACKED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4"]
PACKED += ["Q2_K", "Q3_K", "IQ4_XS"]
RNG = np.random.default_rng(0)


def blocks(kind, *rows, count=3):
    """Random bytes, in which no float16 is infinite or NaN."""
    data = RNG.integers(0, 256, (*rows, count * gguf.GGML_QUANT_SIZES[Kind[kind]][1]), np.uint8)
    return data if kind == "MXFP4" else np.where(data & 0x7C == 0x7C, data & 0xBF, data)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "é"])
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", PACKED)
def test_a_gguf_type_stays_packed_and_decodes_as_its_package_does(kind, device, tmp_path):
    data = blocks(kind, 2, 70)
    q = load(write_gguf(tmp_path / "m.gguf", {"w": (kind, data)}), device=device)["w"]
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, Kind[kind])
    assert (q.kind, q.scheme.name, q.shape) == ("quantized", kind, expected.shape)
    assert sum(part.size * part.dtype.itemsize for part in q.parts.values()) < 1.2 * data.size + 1024
    np.testing.assert_array_equal(dequantize(q).numpy(), expected)
    x = RNG.standard_normal((1, q.shape[-1])).astype("f")
    rows = np.flatnonzero(np.abs(expected[1]).max(1) < 1e30)
    found, exact = ext.nn.linear(ext.asarray(x, device=device), q[1]).numpy()[0, rows], expected[1, rows].astype(float)
    assert len(rows) > 20 and (np.abs(found - exact @ x[0]) <= 1e-5 * np.abs(exact) @ np.abs(x[0])).all()


def test_other_gguf_types_load_plain_or_need_dequantize(tmp_path):
    plain, q2 = RNG.standard_normal((2, 4)).astype("f"), blocks("IQ2_XS", 2)
    halves = gguf.quants.quantize(plain, Kind.BF16)
    tensors = {"f32": (None, plain), "bf16": ("BF16", halves), "q2": ("IQ2_XS", q2), "q8": ("Q8_0", blocks("Q8_0", 1))}
    path = write_gguf(tmp_path / "m.gguf", tensors)
    weights, dense = load(path), load(tmp_path, dequantize=True)
    assert list(weights) == list(tensors) and weights.metadata["tokenizer.ggml.tokens"] == ["a", "é"]
    np.testing.assert_array_equal(weights["f32"].numpy(), plain)
    np.testing.assert_array_equal(weights["bf16"].numpy().astype("f"), gguf.quants.dequantize(halves, Kind.BF16))
    with pytest.raises(Unsupported, match=r"'q2'.*IQ2_XS.*dequantize=True"):
        weights["q2"]
    np.testing.assert_array_equal(dense["q2"].numpy(), gguf.quants.dequantize(q2, Kind.IQ2_XS))
    assert dense["q8"].kind == "quantized" and "q2" in weights and weights.get("absent") is None


def test_a_gguf_tensor_of_several_pieces_is_repacked_whole(tmp_path):
    data = blocks("Q4_0", 3, 60001)
    q = load(write_gguf(tmp_path / "m.gguf", {"w": ("Q4_0", data)}))["w"]
    np.testing.assert_array_equal(dequantize(q).numpy(), gguf.quants.dequantize(data, Kind.Q4_0))


def test_gguf_shards_load_together(tmp_path):
    tensors = {name: (None, np.full(4, n, "f")) for n, name in enumerate("abc")}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    assert [t.numpy()[0] for t in load(tmp_path).values()] == [0, 1, 2]
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(FileError, match="00002-of"):
        load(tmp_path / "m-00001-of-00002.gguf")
    with pytest.raises(FileError, match="one of 2 shards"):
        load((tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "m.gguf"))


def test_gguf_metadata_and_plain_tensors_are_what_the_package_reads(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in gguf.GGUFReader.gguf_scalar_to_np:
        value = -3 if kind.name.startswith(("INT", "FLOAT")) else 200
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value, 0], gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [["a", ""], ["é"]])
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8"):
        writer.add_tensor(code, np.arange(-3, 3, dtype=code).reshape(2, 3))
    writer.add_tensor("empty", np.zeros((0, 3), "f"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    ours, theirs = load(tmp_path), gguf.GGUFReader(tmp_path / "m.gguf")
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert len(ours) == len(theirs.tensors) == 8
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(ours[tensor.name].numpy(), tensor.data, strict=True)


def test_a_token_that_is_not_utf8_keeps_its_bytes(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": (None, np.ones(4, "f"))})
    path.write_bytes(path.read_bytes().replace("é".encode(), b"\xe2\x96"))
    tokens = load(path).metadata["tokenizer.ggml.tokens"]
    assert [each.encode("utf-8", "surrogateescape") for each in tokens] == [b"a", b"\xe2\x96"]


def test_stated_sizes_that_a_file_cannot_hold_are_refused_under_a_memory_cap(tmp_path):
    def gguf_file(tensors, keys, form="", *fields):
        return struct.pack("<4sIQQQc" + form, b"GGUF", 3, tensors, keys, 1, b"k", *fields)

    def safetensors_file(shape, end):
        header = json.dumps({"k": {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}}).encode()
        return struct.pack("<Q", len(header)) + header

    huge = 1 << 40
    files = [
        *((gguf_file(0, 1, "IIQ", 9, code, huge), f"'k' needs {huge} items") for code in (0, 8, 9)),
        (gguf_file(0, 1, "IIQIQ", 9, 9, 1, 6, huge), f"'k' needs {huge} items"),
        (gguf_file(0, 1, "IQ", 8, huge), f"'k' needs {huge} bytes"),
        (gguf_file(huge, 0), f"{huge} tensors"),
        (gguf_file(0, huge), f"{huge} keys"),
        (gguf_file(1, 0, "I", 1 << 17), "131072 axes"),
        (gguf_file(1, 0, "IQQIQ", 2, huge, huge, 0, 0), "'k' ends at byte"),
        (gguf_file(1, 0, "IQIQ", 1, 4, 0, (1 << 64) - 32), "'k' ends at byte"),
        (struct.pack("<Qc", huge, b"{"), f"header of {huge} bytes"),
        (struct.pack("<Qc", 99_000_000, b"{"), "header of 99000000 bytes"),
        (safetensors_file([huge], huge), "'k' ends at byte"),
        (safetensors_file([huge], 1 << 21), "no readable"),
    ]
    for number, (head, _) in enumerate(files):
        (tmp_path / str(number)).write_bytes(head + bytes(1 << 21))
    code = f"""
        import resource, gguf, safetensors, ext.quant
        device = ext.device("ndarray")
        cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for number in range({len(files)}):
            try:
                print(ext.quant.load(str(number), device=device))
            except ext.errors.FileError as error:
                print(error)
    """
    for line, (_, words) in zip(python(code, cwd=tmp_path).stdout.splitlines(), files, strict=True):
        assert words in line


@pytest.mark.parametrize(
    "names", [("m-00001-of-00002", "m-00002-of-00002"), ("m-00000-of-00001", "m-00001-of-00001"), ("0", "1")]
)
def test_safetensors_shards_need_no_index(names, tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in names]
    for path, key, value in zip(paths, "ab", (1, 2)):
        safetensors.numpy.save_file({key: np.full(1, value)}, path)
    (tmp_path / f"._{paths[0].name}").write_bytes(b"\0\5\26\7")
    assert {key: tensor.item() for key, tensor in load(tmp_path).items()} == {"a": 1, "b": 2}
    assert list(load(paths[0])) == ["a"]
    paths[1].write_bytes(paths[0].read_bytes())
    with pytest.raises(FileError, match="name one of them"):
        load(tmp_path)


@pytest.mark.parametrize(("present", "missing"), [((1,), 2), ((1, 2), 3), ((1, 3), 2), ((2, 3), 1)])
def test_a_missing_shard_is_named(present, missing, tmp_path):
    for number in present:
        safetensors.numpy.save_file({str(number): np.ones(1)}, tmp_path / f"m-{number:05}-of-00003.safetensors")
    with pytest.raises(FileError, match=f"lacks shard {missing} of the 3"):
        load(tmp_path)


def test_tied_weights_load_under_every_name(tmp_path):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(5, 3), "head": torch.nn.Linear(3, 5)})
    model.head.weight = model.embed.weight
    safetensors.torch.save_model(model, tmp_path / "m.safetensors", {"format": "pt"})
    found = {name: tensor.numpy() for name, tensor in load(tmp_path).items()}
    np.testing.assert_equal(found, {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    save(tmp_path / "m.safetensors", {"w": ext.ones(1)}, metadata={"best": "w"})
    assert list(load(tmp_path)) == ["w"]


def test_every_dtype_that_can_be_saved_loads(tmp_path):
    arrays = {
        f"{dtype}{shape}": (RNG.random(shape) * np.array(9)).astype(dtype.dtype)
        for dtype in dtypes.ALL
        for shape in ((), (2, 3), (0, 3))
        if dtype is not ext.complex128
    }
    save(tmp_path / "m.safetensors", {name: ext.asarray(np.asarray(array)) for name, array in arrays.items()})
    found = load(tmp_path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name].numpy(), array, strict=True)
    with pytest.raises(FileError, match="'z' is complex128"):
        save(tmp_path / "m.safetensors", {"z": ext.zeros(1, dtype=ext.complex128)})


def test_save_does_not_pass_safetensors_off_as_another_format(tmp_path):
    for name in ("o.gguf", "o.GGUF", "o.safetensors.index.json"):
        with pytest.raises(InvalidArgument, match="writes safetensors"):
            save(tmp_path / name, {"x": ext.ones(1)})
    assert not os.listdir(tmp_path)
    with pytest.warns(UserWarning, match="will hold safetensors"):
        save(path := tmp_path / "o.npz", {"x": ext.ones(1)})
    for name in ("o.gguf", "o.json"):  # version 0.1.0 wrote safetensors under any name
        assert load(path := path.rename(tmp_path / name))["x"].item() == 1


def test_safetensors_from_pytorch_load_in_every_dtype_and_in_shards(tmp_path):
    names = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int64", "uint8", "bool")
    tensors = {name: (torch.rand(3, 2) * 9).to(getattr(torch, name)) for name in names}
    shards = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(names)}
    for shard in set(shards.values()):
        own = {name: tensors[name] for name in names if shards[name] == shard}
        safetensors.torch.save_file(own, tmp_path / shard, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    weights = load(tmp_path)
    assert weights.metadata == {"format": "pt"} and len(weights) == len(names)
    for name, tensor in weights.items():
        assert tensor.dtype.name == name
        np.testing.assert_array_equal(tensor.numpy().astype("f"), tensors[name].float())
    for shard, words in (("../model-0.safetensors", "not beside it"), ("model-1.safetensors", "does not hold it")):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"float32": shard}}))
        with pytest.raises(FileError, match=words):
            load(tmp_path)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_truncated_file_names_the_tensor_and_no_cut_gives_another_error(suffix, tmp_path):
    path, tensors = tmp_path / f"m.{suffix}", {"first": np.ones(64, "f"), "second": np.ones(64, "f")}
    if suffix == "gguf":
        write_gguf(path, {name: (None, data) for name, data in tensors.items()})
    else:
        save(path, {name: ext.asarray(data) for name, data in tensors.items()})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        missing = len(whole) - length
        with pytest.raises(FileError, match="'second'" if missing <= 256 else "'first'" if missing <= 512 else "load"):
            load(path)


def test_other_files_get_a_clear_error(tmp_path):
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><title>Not found</title>")
    (tmp_path / "empty").mkdir()
    for name, words in (("lfs.safetensors", "LFS"), ("page.safetensors", "no readable"), ("absent", "No such file")):
        with pytest.raises(FileError, match=words):
            load(tmp_path / name)
    for folder, words in ((tmp_path, "name one of them"), (tmp_path / "empty", "holds no")):
        with pytest.raises(FileError, match=words):
            load(folder)


def test_saved_tensors_come_back_bit_for_bit(tmp_path):
    w = ext.asarray(RNG.standard_normal((2, 3, 40)), dtype=ext.bfloat16)
    tensors = {name: quantize(w, name) for name in ("int4", "nvfp4", "nf4")}
    tensors["gguf"] = load(write_gguf(tmp_path / "m.gguf", {"w": ("Q6_K", blocks("Q6_K", 2))}))["w"]
    tensors |= {"view": w[:, ::-1, 0], "scalar": ext.asarray(2.5), "whole": quantize(w, "fp8", block="tensor")[1]}
    save(tmp_path / "m.safetensors", tensors, metadata={"author": "é"})
    found = load(tmp_path / "m.safetensors")
    assert set(found) == set(tensors) and found.metadata == {"author": "é"}
    for name, tensor in tensors.items():
        assert (found[name].kind, found[name].shape, found[name].dtype) == (tensor.kind, tensor.shape, tensor.dtype)
        ext.testing.assert_close(found[name], tensor, rtol=0, atol=0)


def write_format(path, version, shape):
    described = {"w": {"scheme": "int4", "block": 8, "bits": 0, "shape": shape, "dtype": "float32"}}
    parts = {"w:values": np.array([0x3087E2F1], "u4"), "w:scales": np.array([0.5], "f")}
    safetensors.numpy.save_file(parts, path, {"ext.format": version, "ext.quantized": json.dumps(described)})
    return path


def test_format_1_opens_and_a_later_or_damaged_one_is_refused(tmp_path):
    assert dequantize(load(write_format(tmp_path / "a", "1", [8]))["w"]).numpy().tolist() == [
        0.5,
        -0.5,
        1,
        -1,
        3.5,
        -4,
        0,
        1.5,
    ]
    with pytest.raises(FileError, match="format version 2"):
        load(write_format(tmp_path / "b", "2", [8]))
    with pytest.raises(FileError, match=r"'w'.*damaged"):
        load(write_format(tmp_path / "c", "1", [80]))["w"]


def test_a_failed_save_leaves_the_old_file_and_a_replaced_one_is_noticed(tmp_path, monkeypatch):
    path, x = tmp_path / "m.safetensors", ext.ones(8)
    save(path, {"x": x})
    path.chmod(0o640)
    before = load(path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FileError, match="No space"):
        patch.setattr(os, "fsync", full)
        save(path, {"x": x * 2})
    with pytest.raises(InvalidArgument, match="rename"):
        save(path, {"q": quantize(x, "int4"), "q:scales": x})
    assert os.listdir(tmp_path) == [path.name] and before["x"].numpy()[0] == 1
    save(path, {"x": before["x"] * 3})
    assert load(path)["x"].numpy()[0] == 3 and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(FileError, match="has changed"):
        before["x"]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mappings")
def test_no_file_stays_open_or_mapped_which_would_lock_it_on_windows(tmp_path):
    x = RNG.standard_normal((4, 32)).astype("f")
    save(tmp_path / "m.safetensors", {"x": ext.asarray(x)})
    write_gguf(tmp_path / "m.gguf", {"x": (None, x)})
    files = [load(tmp_path / name) for name in ("m.safetensors", "m.gguf")]
    tensors = [each["x"] for each in files]
    with open("/proc/self/maps") as maps:
        held = maps.read() + "".join(os.path.realpath(each) for each in os.scandir("/proc/self/fd"))
    assert str(tmp_path) not in held
    assert all((each.numpy() == x).all() for each in tensors)
