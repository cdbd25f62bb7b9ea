"""Print docs/flags.md. Usage: python -m local.write_flags > docs/flags.md"""

from earful.config.components import COMPONENTS, RECOGNITION
from earful.config.icefall import IcefallFlags
from earful.config.layers import Defaults
from earful.config.run import sections
from earful.decoding.transcriber import SearchConfig
from earful.inference import InferenceConfig
from earful.interop.sources import ImportConfig
from earful.labeling.extract import ExtractConfig
from earful.labeling.label import LabelConfig
from earful.prepare.config import PrepareConfig
from earful.settings import Settings, flag, spell
from earful.tasks.align import AlignConfig
from earful.tasks.average import AverageConfig, WeightsConfig
from earful.tasks.bench import BenchConfig
from earful.tasks.bpe import BpeConfig
from earful.tasks.decode import DecodeConfig
from earful.tasks.export import ExportConfig
from earful.tasks.lm import LmConfig
from earful.tasks.probe import ProbeConfig
from earful.tasks.transcribe import TranscribeConfig

_OPENING = """# Flags

`local/write_flags.py` generates this page from the settings. Training's defaults are the base preset's, and
fine-tuning's are those for a pretrained model and `--subset 100h`.
`earful pretrain --preset small --encoder zipformer --help-all` shows them for any other choice.
"""
_FINETUNING = {"objective": RECOGNITION, "pretrained_dir": __file__}  # Any file will do: it is not opened.
_OTHERS: dict[str, list[type[Settings]]] = {
    "prepare": [PrepareConfig],
    "label": [LabelConfig],
    "probe": [ProbeConfig],
    "bpe": [BpeConfig],
    "average, which also takes decode's --exp-dir, --epoch, --avg and --use-averaged-model": [AverageConfig],
    "lm": [LmConfig],
    "decode": [WeightsConfig, DecodeConfig],
    "decode and transcribe": [SearchConfig],
    "transcribe": [TranscribeConfig],
    "align": [AlignConfig],
    "label, probe, decode, transcribe, align and extract": [InferenceConfig],
    "extract": [ExtractConfig],
    "import": [ImportConfig],
    "export": [ExportConfig],
    "bench, which also takes the flags that shape a pretraining update": [BenchConfig],
}


def _table(
    sections: list[type[Settings]], run: Defaults | None = None, finetuning: Defaults | None = None
) -> str:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    values = run.values if run else {}
    others = {name: finetuning.values[name] for name in finetuning.run.to_values()} if finetuning else {}
    for section in sections:
        for name, rules in section.rules().items():
            default = spell(values.get(name, getattr(section, name)))
            if name in others and name != "objective" and spell(others[name]) != default:
                default += f"; finetune: {spell(others[name])}"
            choices = ", ".join(str(choice) for choice in rules.choices if choice != RECOGNITION)
            rows.append(f"| `{flag(name)}` | {default} | {rules.help}{f' ({choices})' * bool(choices)} |")
    return "\n".join(rows) + "\n"


def flags_page() -> str:
    parts, shown = [_OPENING, "## pretrain and finetune\n"], set[str | None]()
    for choice in [{}, *({kind: name} for kind, table in COMPONENTS.items() for name in table)]:
        finetuning = Defaults.of(choice | _FINETUNING)
        run = finetuning if choice.get("objective") == RECOGNITION else Defaults.of(choice)
        for section in [*sections(run.choices), IcefallFlags]:
            if section.__doc__ not in shown:
                only = " (finetune only)" * (run is finetuning)
                parts += [f"### {section.__doc__}{only}\n", _table([section], run, finetuning)]
                shown.add(section.__doc__)
    for commands, others in _OTHERS.items():
        parts += [f"## {commands}\n", _table(others)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(flags_page(), end="")
