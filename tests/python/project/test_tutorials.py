"""The tutorials' scripts give what their pages say. tests/hosts runs those for other frameworks."""

import re
from importlib.util import find_spec

import pytest

from manual import run_tutorial

pytestmark = pytest.mark.large


def test_the_recommender_learns_and_is_served_from_its_cache():
    said = run_tutorial("recommender.py")
    assert "offsets: [0, 4, 6, 9]" in said
    assert int(re.search(r"top 3 for (\d+)%", said)[1]) > 90
    assert "from the cache, and 2 new" in said
    assert re.search(r"browsing shelf (\d+), recommended shelf \1$", said)


def test_the_language_model_is_unchanged_by_mhc_and_then_learns():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    except OSError:
        pytest.skip("needs HuggingFaceTB/SmolLM2-135M from the Hugging Face hub")
    losses = re.findall(r"^loss.*: +(\S+)$", run_tutorial("language_model.py"), re.MULTILINE)
    trained, with_mhc, tuned, reloaded = map(float, losses)
    assert with_mhc == pytest.approx(trained, abs=2e-3)
    assert reloaded == tuned < trained


@pytest.mark.parametrize(
    ("framework", "package", "operator"),
    [
        ("transformers", "transformers", "mhc_post"),
        ("nvidia", "torch", "hstu_attention"),
        ("generative_recommenders", "generative_recommenders", "hstu_layer"),
        ("torcheasyrec", "tzrec", "hstu_layer"),
    ],
)
def test_one_line(framework, package, operator):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    assert operator in run_tutorial(f"in_{framework}.py")
