import sys

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile
from support import ROOT, run

SPECTROGRAM = ROOT / "examples/spectrogram.py"
TONES = np.sin(2 * np.pi * np.repeat([1000, 4000], 8000) * np.arange(16000) / 16000)


@pytest.mark.parametrize("samples", [(TONES * 100 + 128).astype("u1"), np.stack([TONES, TONES / 2], 1).astype("f")])
def test_a_tone_lights_the_row_of_its_pitch(samples, tmp_path):
    wavfile.write(tmp_path / "tones.wav", 16000, samples)
    run(sys.executable, SPECTROGRAM, tmp_path / "tones.wav", "--mels", 64)
    brightness = np.asarray(Image.open(tmp_path / "tones.png")).sum(-1)
    assert brightness.shape == (64, 63)
    rows = np.log1p(np.array([1000, 4000]) / 700) / np.log1p(8000 / 700) * 65 - 1
    np.testing.assert_allclose(63 - brightness[:, [10, 50]].argmax(0), rows, atol=0.6)


@pytest.mark.parametrize("content", [b"ID3 an mp3 file", b"RIFF\x24\0\0\0WAVEfmt "])
def test_another_kind_of_file_is_explained(content, tmp_path):
    (tmp_path / "a.wav").write_bytes(content)
    assert run(sys.executable, SPECTROGRAM, tmp_path / "a.wav", status=1).stderr.startswith("error: ")
