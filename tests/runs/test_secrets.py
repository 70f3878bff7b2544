import json
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine import envs, secrets
from rl_engine.errors import UserError
from rl_engine.user_code import with_variables


@pytest.fixture(autouse=True)
def _none_seen(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", {})


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("j.py:f(api_key=sk-1)", "j.py:f(api_key=${RL_ENGINE_SECRET_API_KEY})"),
        ("j.py:f(n=1, token='a,b c')", "j.py:f(n=1, token='${RL_ENGINE_SECRET_TOKEN}')"),
        ("j.py:f(password=two words, n=1)", "j.py:f(password=${RL_ENGINE_SECRET_PASSWORD}, n=1)"),
        ("j.py:F(sk-abc)", "j.py:F(${RL_ENGINE_SECRET_KEY})"),
        ("j.py:f(openai_key=Zx81mQ)", "j.py:f(openai_key=${RL_ENGINE_SECRET_OPENAI_KEY})"),
        ("j.py:f(url=http://a:pw@h/)", "j.py:f(url=http://a:${RL_ENGINE_SECRET_PASSWORD}@h/)"),
        (
            '{"url": "http://h/?token=t1&n=2"}',
            '{"url": "http://h/?token=${RL_ENGINE_SECRET_TOKEN}&n=2"}',
        ),
        ('{"a": {"X-Api-Key": "k"}}', '{"a": {"X-Api-Key": "${RL_ENGINE_SECRET_X_API_KEY}"}}'),
        ('{"password": 1234}', '{"password": "${RL_ENGINE_SECRET_PASSWORD}"}'),
    ],
)
def test_a_secret_becomes_a_reference(text, stored):
    assert secrets.conceal(text) == stored
    assert secrets.conceal(stored) == stored


@pytest.mark.parametrize(
    "text",
    [
        "/home/sk-1/task-2.py:f(key=answer, max_tokens=100, stop_token=END, eos_token=</s>)",
        '{"obs_key": "image", "use_auth": true, "token": null, "keys": 3, "passable": "a1b2"}',
        '{"obs_key": "agentPos", "goal_key": "desired_goal_position", "key": "rgb.front"}',
        "j.py:f(answer_key=groundTruth, n_cookie=5, end_token=####, key=answer_2, tokens=12000)",
        '{"credentials": {"n": 1}, "url": "http://host:80/a@b"}',
    ],
)
def test_other_arguments_stay(text):
    assert secrets.conceal(text) == text


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_keys": ["ZZabc32345"]},
        {"auth": ["bob", "ZZhunter"]},
        {"api_key_1": "ZZ", "secret_key_base": "ZZz", "openai_key": "ZZ~a"},
        {"judge_key": "ZZ!abc$123", "credentials": {"user": "a", "key": "ZZ"}},
        {"h": "Bearer ZZabc", "headers": [["X-Api-Key", "ZZ"]]},
        {"url": "https://ZZabc12345@example.invalid/x", "other": "redis://a:ZZ/b@example.invalid"},
        {"inner": '{"password": "ZZ"}'},
    ],
    ids=str,
)
def test_a_secret_is_found_wherever_it_stands(kwargs):
    stored = secrets.conceal(json.dumps(kwargs))
    assert "ZZ" not in stored
    assert json.loads(stored).keys() == kwargs.keys()


@pytest.mark.parametrize("typo", ['f(api_key="ZZx1" n=1)', "{api_key: ZZx1}", "{'token': 'ZZ x"])
def test_a_typo_is_quoted_without_its_secret(typo):
    assert "ZZ" not in secrets.starred(typo + "'" * typo.endswith("x"))


def test_a_traceback_hides_a_secret():
    kwargs = {"api_key": 'ZZ"a\\b1'}
    with pytest.raises(UserError) as caught:
        envs.make("CartPole-v1", envs.EnvConfig(env_kwargs=kwargs))
    shown = "".join(traceback.format_exception(caught.value))
    assert "api_key" in shown
    assert "ZZ" not in shown


def test_two_secrets_of_one_name_get_two_variables():
    first, second, again = secrets.conceal([f"f(api_key={x})" for x in ("one1", "two2", "one1")])
    assert first == again != second


def test_the_variable_that_holds_it_is_named(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-1")
    assert secrets.conceal("j.py:f(api_key=sk-1)") == "j.py:f(api_key=${JUDGE_KEY})"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.characters(codec="ascii", exclude_characters="\0$<*"), min_size=6))
def test_json_stays_json_and_gets_its_secret_back(secret):
    kwargs = {"n": 1, "api_key": secret, "name": "x"}
    stored = json.loads(secrets.conceal(json.dumps(kwargs)))
    assert stored == kwargs | {"api_key": "${RL_ENGINE_SECRET_API_KEY}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RL_ENGINE_SECRET_API_KEY", secret)
        assert with_variables(stored) == kwargs


def test_an_error_hides_a_secret_wherever_it_stands():
    secrets.remember('{"api_key": "hunter22"}')
    assert str(UserError("401 for hunter22, not hunter222")) == "401 for ***, not hunter222"
