import pytest

from rl_engine.cli.train import parse
from rl_engine.errors import UserError

FLAGS = ["--model", "m", "--data", "d", "--reward", "arithmetic", "--out", "o"]


@pytest.fixture
def read(tmp_path):
    def write_and_parse(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return parse("grpo", [*FLAGS, "--config", str(tmp_path / name)])[1].config

    return write_and_parse


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "reward: a\nsteps: 1\n'reward': b", "'reward' is given more than once"),
        ("a.yaml", "group-size: 2\ngroup_size: 4", "'group_size' is given more than once"),
        ("a.yaml", "vllm_options: {a: 1, a: 2}", "'a' is given more than once"),
        ("a.json", '{"lr": 1, "lr": 2}', "'lr' is given more than once"),
        ("a.json", '{"top_k": 1, "top-k": 1}', "'top_k' is given more than once"),
        ("a.toml", "top_k = 1\ntop-k = 2", "'top_k' is given more than once"),
        ("a.toml", "lr = 1\nlr = 2", "'lr' is given more than once"),
    ],
)
def test_a_key_that_is_given_twice_is_refused(read, name, text, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'max_grad_norm = "None"\nseed = 10\nsystem_prompt = "Café"'),
        ("a.yaml", "max-grad-norm: None\nseed: 010\nsystem_prompt: Café"),
        ("a.json", '{"max_grad_norm": "None", "seed": 10, "system_prompt": "Café"}'),
    ],
)
def test_values_mean_what_they_do_on_the_command_line(read, name, text):
    config = read(name, text, "cp1252")
    assert (config.max_grad_norm, config.seed, config.system_prompt) == (None, 10, "Café")
