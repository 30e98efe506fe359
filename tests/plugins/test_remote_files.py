"""Weights that a server reads, inside the one folder that it was given."""

import importlib.util
import json
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import require

import ext
from ext.errors import FileError

sys.path.append(str(Path(__file__).parent))
from remote_support import Server

MATRIX = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def remote(folder):
    with Server("--device", "cpu", "--files", folder) as server:
        yield server.connect()


@pytest.fixture(scope="module")
def weights(folder):
    require(importlib.util.find_spec("safetensors"), "it needs safetensors")
    w = ext.asarray(MATRIX, device="cpu")
    tensors = {"dense": w, "packed": ext.quant.quantize(w, "int4")}
    outside = folder.with_name(folder.name + "-private")
    for each in (folder / "model", folder / "linked", outside):
        each.mkdir()
    for each in (folder / "model", outside):
        ext.quant.save(each / "w.safetensors", tensors, metadata={"by": "us"})
    for link in ("link.safetensors", "linked/w.safetensors", "s-00002-of-00002.gguf"):
        (folder / link).symlink_to(outside / "w.safetensors")
    (folder / "away").symlink_to(outside)
    (folder / "s-00001-of-00002.gguf").write_bytes(b"GGUF")
    for name, shard in (("by-link", "link.safetensors"), ("by-name", f"../{outside.name}/w.safetensors")):
        (folder / f"{name}.json").write_text(json.dumps({"weight_map": {"dense": shard}}))
    (folder / "configured").mkdir()
    (folder / "configured/config.json").symlink_to(outside / "w.safetensors")
    (folder / "configured/index.json").write_text(json.dumps({"weight_map": {}}))
    os.mkfifo(folder / "pipe")
    return tensors, outside


def test_weights_are_read_on_the_server(remote, folder, weights):
    for path in ("model", folder / "model/w.safetensors"):
        before = remote.engine.traffic().bytes_sent
        loaded = ext.quant.load(path, device=remote)
        dense, packed = loaded["dense"], loaded["packed"]
        assert remote.engine.traffic().bytes_sent - before < MATRIX.nbytes and loaded.metadata == {"by": "us"}
        np.testing.assert_array_equal(dense.numpy(), MATRIX)
        np.testing.assert_array_equal(packed.values.numpy(), weights[0]["packed"].values.numpy())
    rows = ext.take(ext.reshape(ext.concat([packed, packed]), (2, 8, 64)), ext.asarray([1], device=remote), axis=0)
    np.testing.assert_array_equal(rows.values.numpy()[0], packed.values.numpy())


def test_a_token_that_is_not_utf8_reaches_the_client(remote, folder):
    (folder / "tokens.gguf").write_bytes(struct.pack("<4sIQQQcIQc", b"GGUF", 3, 0, 1, 1, b"k", 8, 1, b"\xff"))
    assert ext.quant.load("tokens.gguf", device=remote).metadata == {"k": "\udcff"}


def test_no_path_leads_out_of_the_served_folder(remote, weights):
    _, outside = weights
    paths = [
        outside,
        outside / "absent",
        f"../{outside.name}",
        "..",
        "link.safetensors",
        "linked",
        "configured",
        "configured/index.json",
        "away/w.safetensors",
    ]
    for path in (*paths, "by-link.json", "by-name.json", "s-00001-of-00002.gguf"):
        with pytest.raises(FileError, match="leads outside"):
            ext.quant.load(path, device=remote)
    with pytest.raises(FileError, match="not a plain file"):
        ext.quant.load("pipe", device=remote)
    loaded = ext.quant.load("model", device=remote)
    loaded._index["path"] = str(outside / "w.safetensors")
    with pytest.raises(FileError, match="leads outside"):
        loaded["dense"]


def test_a_server_without_the_flag_reads_no_file_and_a_local_one_can_be_sent(folder, weights):
    with Server("--device", "cpu") as server:
        device = server.connect()
        with pytest.raises(FileError, match="--files DIR"):
            ext.quant.load(folder / "model", device=device)
        sent = ext.asarray(ext.quant.load(folder / "model", device="cpu")["packed"], device=device)
        assert sent.device is device
        np.testing.assert_array_equal(sent.scales.numpy(), weights[0]["packed"].scales.numpy())
