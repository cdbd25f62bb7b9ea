"""Transcribe with a model from `earful export --format onnx`, without torch or Earful.

pip install onnxruntime soundfile soxr
python transcribe_onnx.py model.onnx a.flac b.wav
"""

import json
import re
import sys
from itertools import groupby

import numpy as np
import onnxruntime
import soundfile
import soxr


def spell(token: str) -> bytes:
    """<0xE2> is one byte of a letter. <blank>, <unk> and their like write nothing."""
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return b"" if re.fullmatch("<.+>", token) else token.replace("▁", " ").encode()


session = onnxruntime.InferenceSession(sys.argv[1])
tokens = json.loads(session.get_modelmeta().custom_metadata_map["tokens"])
for path in sys.argv[2:]:
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio = soxr.resample(channels.mean(1), rate, 16000)
    log_probs, _ = session.run(None, {"waveforms": audio[None], "lengths": np.array([len(audio)])})
    text = b"".join(spell(tokens[id]) for id, _ in groupby(log_probs[0].argmax(-1)))
    print(path, " ".join(text.decode(errors="ignore").split()), sep="\t")
