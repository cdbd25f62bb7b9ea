import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from kit import melody, stored, write_audio

from earful.inference import Inference
from earful.text.vocabulary import Vocabulary


@pytest.fixture
def planted(cli, save, tmp_path, monkeypatch):
    """A recogniser whose output a test chooses, and a manifest. Each utterance is (reference, hypothesis).

    A token lasts two frames, and two blanks follow. In "DO RE/DO MI" it slightly prefers the first.
    """
    frames, passes = {}, []

    def features(self, clips):
        for clip in clips:
            passes.append(clip)
            yield [frames[Path(clip.path).stem]]

    def plant(utterances, vocabulary=None, blank=0, name="test", speakers=None):
        vocabulary = vocabulary or Vocabulary.of_characters(
            [hypothesis.replace("/", "") for _, hypothesis in utterances]
        )
        checkpoint, size = stored(model := save(vocabulary, objective="recognition")), len(vocabulary.tokens)
        checkpoint["model"] |= {
            "ctc.output.weight": torch.eye(size, 32),
            "ctc.output.bias": torch.zeros(size),
        }
        torch.save(checkpoint, model)
        rows = []
        for number, (reference, hypothesis) in enumerate(utterances):
            paths = [
                [[t, t, blank, blank] for t in vocabulary.encode(text)] for text in hypothesis.split("/")
            ]
            hot = F.one_hot(torch.tensor(paths, dtype=torch.long).flatten(1), 32).float()
            frames[f"{name}{number}"] = (0.52 * hot[0] + 0.48 * hot[-1] + 1e-4).log()
            path = write_audio(tmp_path / f"{name}{number}.wav", melody(1, len(frames)))
            speaker = {"speaker": speakers[number]} if speakers else {}
            rows.append(json.dumps({"path": path.name, "text": reference, **speaker}))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
        cli("prepare", tmp_path / f"{name}.jsonl", "--manifest-dir", tmp_path / "manifests")
        (cuts,) = tmp_path.glob(f"manifests/*_cuts_{name}.*")

        def decode(*flags):
            result = cli(
                "decode", "--checkpoint", model, "--cuts", cuts, "--out-dir", tmp_path / "out", *flags
            )
            lines = (tmp_path / "out/hypotheses.txt").read_text().splitlines()
            scores = json.loads((tmp_path / "out/scores.json").read_text())
            return SimpleNamespace(
                **scores, **vars(result), hypotheses=[line.split("\t")[1] for line in lines]
            )

        return SimpleNamespace(model=model, cuts=cuts, decode=decode, passes=passes)

    monkeypatch.setattr(Inference, "features_by_batch", features)
    return plant
