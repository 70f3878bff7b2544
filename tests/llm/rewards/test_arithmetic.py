import pytest

from rl_engine.llm.rewards.builtin import arithmetic


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        (" 12\n", 1.0),
        ("7 + 5 = 12.", 0.91),
        ("Well. " * 20 + "12", 0.5),
        ("12 + 5 = 17", 0.0),
        ("112", 0.0),
        ("-12", 0.0),
        ("0.12", 0.0),
        ("", 0.0),
    ],
)
def test_the_reward_is_for_ending_in_the_right_number_briefly(text, reward):
    chat = [{"role": "assistant", "content": text}]
    assert arithmetic([text, chat], ["12", "12"]) == pytest.approx([reward, reward])
