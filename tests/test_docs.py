import re
import shutil
import subprocess
import sys

import pytest
from kit import ROOT, metrics, pretrain_flags, stored

from local.write_flags import flags_page


@pytest.mark.slow
def test_the_new_objective_of_the_architecture_page_trains(corpus, exp, tmp_path):
    source, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/development.md").read_text(), re.S)
    package = shutil.copytree(ROOT / "earful", tmp_path / "earful")
    (package / "objectives/loudness.py").write_text(source)
    components = package / "build/components.py"
    components.write_text(components.read_text().replace('"objective": {\n', f'"objective": {{\n{line}'))
    flags = pretrain_flags(corpus, exp, label_dir=None, num_epochs=3, final_dim=None)
    flags += ["--objective", "loudness"]
    subprocess.run([sys.executable, "-m", "earful", *flags], cwd=tmp_path, check=True)
    first, *_, last = metrics(exp, "valid")
    assert last["loss"] < first["loss"] and last["accuracy"] > 0.9
    settings = stored(exp / "last.pt")["settings"]
    assert (settings["loud_above"], settings["mask_length"], settings["lr"]) == (2, 5, 1e-3)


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
