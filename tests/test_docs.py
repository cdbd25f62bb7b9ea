import re
import sys
from types import ModuleType
from unittest.mock import MagicMock

from kit import ROOT, metrics

from local.write_flags import flags_page


def test_the_flags_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flags_page(), (
        "run: python -m local.write_flags > docs/flags.md"
    )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_tracking_scripts_pass_on_a_runs_settings_and_metrics(train, tmp_path, monkeypatch):
    train(tmp_path / "exp/hubert", max_updates=2, lr=0.002)
    monkeypatch.chdir(tmp_path)
    shared, *scripts = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tracking.md").read_text(), re.S)
    follow = ModuleType("follow")
    exec(shared, vars(follow))
    wandb, mlflow = MagicMock(), MagicMock()
    for name, module in {"follow": follow, "wandb": wandb, "mlflow": mlflow}.items():
        monkeypatch.setitem(sys.modules, name, module)
    for script in scripts:
        exec(script, {})
    assert wandb.init.call_args.kwargs["config"]["lr"] == mlflow.log_params.call_args.args[0]["lr"] == 0.002
    last = metrics(tmp_path / "exp/hubert", "valid")[-1]
    to_wandb = wandb.init().__enter__().log.call_args.args[0]
    assert to_wandb["valid/loss"] == mlflow.log_metrics.call_args.args[0]["valid/loss"] == last["loss"]
    assert to_wandb["update"] == mlflow.log_metrics.call_args.kwargs["step"] == 2
