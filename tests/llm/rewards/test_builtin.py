import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from rl_engine.errors import UserError
from rl_engine.llm.rewards import Classifier, TrainerState
from rl_engine.llm.rewards.scoring import Rewards
from tests.llm import tiny


def scores(reward, texts, prompt="p", **columns):
    rewards, row = Rewards(reward, timeout=60), {"prompt": prompt, **columns}
    rewards.check(row)
    return rewards.score([row] * len(texts), texts, [[7] * 5] * len(texts), TrainerState())


def value(reward, text, **columns):
    total = scores(reward, [text], **columns).total[0]
    return None if math.isnan(total) else total


@pytest.mark.parametrize(
    ("spec", "text", "answer", "expected"),
    [
        ("exact_match", " 007\n", "007", 1),
        ("exact_match", "7", "007", 0),
        ("exact_match", "7", 7, 1),
        ("exact_match", "b", ["a", "b"], 1),
        ("exact_match", "", "", None),
        ("exact_match", "PARIS", "Paris", 0),
        ("exact_match", "12", 12.0, 1),
        ("exact_match", "-12", "-12.00", 1),
        ("exact_match", "12.0", 12, 1),
        ("exact_match", "3.1", "3.10", 0),
        ("exact_match", "0.00001", 1e-5, 1),
        ("exact_match", "0.00001", "1e-05", 1),
        ("exact_match", "0.000015", "1.50E-05", 1),
        ("exact_match", "100000", "1e5", 0),
        ("exact_match", "12", "['twelve', 12]", 1),
        ("exact_match", "0", '[0, "zero", null]', 1),
        ("exact_match", "None", "['zero', None]", 0),
        ("exact_match", "true", True, 1),
        ("exact_match", "False", "FALSE", 1),
        ("exact_match", "1", True, 0),
        ("exact_match", "paris", "['Paris', 'paris']", 1),
        ("exact_match", "it's, é", '["a", "it\'s, \\u00e9"]', 1),
        ("exact_match", "paris", "['Paris' 'paris']", 1),
        ("exact_match", "paris", np.array(["Paris", "paris"]), 1),
        ("exact_match", "['a', 'b']", "['a', 'b']", 1),
        ("exact_match", "1", "[1, 2]", 0),
        ("exact_match", "nan", math.nan, None),
        ("exact_match(ignore_case=true)", "PARIS", "Paris", 1),
        ("exact_match(answer, pattern='<a>(.*?)</a>')", "<a>1</a> no, <a>\n2</a>", "2", 1),
        ("exact_match(pattern='<a>(.*?)</a>')", "2", "2", 0),
        (r"regex(\bcat\b)", "a cat.", None, 1),
        (r'regex("\bcat\b")', "concat", None, 0),
        (r"""regex(r"a{1,2}:b("x").c", full=True)""", 'aa:b"x"\nc ', None, 1),
        ("regex(007, full=true)", "0070", None, 0),
        ("length", "a b", None, 5),
        ("length(unit=characters)", "a b", None, 3),
        ("length(8)", "", None, -3 / 8),
        ("length(min=2, max=2, unit=words)", "a  b", None, 1),
        ("length(max=4)", "", None, 0),
    ],
)
def test_worked_values(spec, text, answer, expected):
    assert value(spec, text, answer=answer) == expected
    assert value(spec, text, answer=answer, prompt=[{"role": "user", "content": "q"}]) == expected


@pytest.mark.parametrize("spec", ["math", "exact_match", "arithmetic", r"regex(\b4\b)"])
@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("p", r"<think>Perhaps \boxed{5}. No.</think>4", 1),
        ("p", r"<think>Perhaps \boxed{4}. No.</think>5", 0),
        ("p", r"<think>Perhaps \boxed{4}", 0),
        ("p", "<think>4", 0),
        ("p", "<think>5</think>\n4\n<think>Or 5", 1),
        ("p", "[THINK]4[/THINK]5", 0),
        ("p", "<reasoning>5</reasoning>\n<answer>\n4\n</answer>", 1),
        ("p", "<think><answer>4</answer></think><answer>5</answer>", 0),
        ("p", "Perhaps 5.</think>4", 1),
        ("p", "Perhaps 4.</think>", 0),
        ("A: <think>\n", "4", 0),
        ("Q\n<think>\nLet me see.", " 4", 0),
        ("A: <think>\n", "5</think>4", 1),
        ("You may use <think> tags.", "4", 1),
        ([{"role": "assistant", "content": "<think>"}], "4", 0),
    ],
)
def test_reasoning_is_not_graded(spec, prompt, text, expected):
    assert value(spec, text, prompt=prompt, answer=4) == expected


def test_a_format_check_and_a_length_still_see_the_reasoning():
    raw = "<think>\na b\n</think>4"
    split = [{"role": "assistant", "reasoning_content": "a b", "content": "4"}]
    rewards = Rewards(
        [r"regex(<think>\n.+</think>\d, full=true)", "regex(a)", "length(unit=words)"]
    )
    arguments = [{"prompt": []}], ["4"], [[1]], TrainerState()
    found = rewards.score(*arguments, messages=[split], raw=[raw]).by_function
    assert found == {"regex": [1], "regex_2": [0], "length": [3]}
    assert scores("regex(</think>)", [raw, "4"]).total == [1, 0]


def test_an_answer_in_an_object():
    assert value("exact_match", "4", reward_model='{"ground_truth": 4}') == 1
    with pytest.raises(UserError, match=r"an object with the keys \['text'\]"):
        value("exact_match", "4", answer={"text": ["4"]})


GSM8K = "She has 500 * 2 = <<500*2=1000>>1000 eggs.\n#### 1,000"


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So 2 boxes.\n#### 1000\nAnd 3 more things.", GSM8K, 1),
        ("#### $1,000.00", GSM8K, 1),
        ("#### 1000 eggs", GSM8K, 1),
        ("It makes 1,000 eggs.", GSM8K, 1),
        ("The answer is 1000.\n#### 100", GSM8K, 0),
        ("#### 1. Count them\nThe answer is 1000", GSM8K, 1),
        ("#### Answer\n1000", GSM8K, 1),
        ("#### -1000", GSM8K, 0),
        ("", GSM8K, 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        ("#### 1/2", 0.5, 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"So $\boxed{1 + 2x}$", "2x+1", 1),
        (r"\boxed{2}", "2x+1", 0),
        (r"\boxed{\sqrt{8}}", r"By Pythagoras it is $\boxed{2\sqrt2}$.", 1),
        ("4", "no one knows", None),
        (r"<think>Perhaps \boxed{4}. No.</think> So \boxed{5}", 5, 1),
        ("#### Step 2", 2, 0),
        ("#### 2 Solve the equation", 2, 0),
        ("#### 2 solve it", 2, 0),
        ("#### 2 Final answer\n5", 2, 0),
        ("#### 2 Final answer\n5", 5, 1),
        ("#### 2.1 Setup\nSo it is 5", 5, 1),
        ("#### 2 eggs a day", 2, 1),
        ("#### 2 Dollars", 2, 1),
        ("Let me see.\n## 2. Add them up\n**Step 2:** add", 2, 0),
        ("#### 5\n### Check 2 things", 5, 1),
        ("### Final answer: 5", 5, 1),
        (r"\boxed{4} <answer>\frac{1}{2}</answer> of 3", 0.5, 1),
        (r"\boxed{4} <answer>5</answer>", 4, 0),
        (r"\boxed{4} <answer></answer>", 4, 0),
        (r"<answer>So $\boxed{5}$.</answer>", r"<think>\boxed{4}</think>\boxed{5}", 1),
        ("0.5", "['1/2', 'half of it']", 1),
    ],
)
def test_maths_answers(text, answer, expected):
    assert value("math", text, solution=answer) == expected


def test_a_maths_answer_may_have_to_be_marked():
    row = {"reward_model": {"ground_truth": "4"}}
    assert scores("math(marked=true)", ["4", "#### 4", r"\boxed{4}"], **row).total == [0, 1, 1]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(value, "math", "$8/2$", **row).result() == 1


def test_an_answer_too_hard_to_compare_is_wrong_and_counted(caplog):
    result = scores("math(seconds=1)", ["\x1b[2J \\boxed{9^{9^{9^{9}}}}", "4"], answer="4")
    assert result.total == [0, 1]
    assert result.metrics["math/timeouts"] >= 1
    assert "\x1b" not in caplog.text


def test_each_is_logged_under_its_own_name():
    metrics = scores(["regex(a)", "regex(b)", "regex(a, name=format)", "length"], ["a"]).metrics
    names = [f"reward/{name}" for name in ("regex", "regex_2", "format", "length")]
    assert [metrics[name] for name in names] == [1, 0, 1, 5]


def test_only_the_models_own_words_count_in_a_chat():
    chat = [("assistant", "one two"), ("tool", "4 4 4"), ("assistant", "5"), ("user", "4")]
    messages = [[{"role": role, "content": content} for role, content in chat]]
    result = Rewards(["length", "length(unit=words)", "exact_match"]).score(
        *([{"prompt": [], "answer": "5"}], [""], [range(9)], TrainerState()),
        messages=messages,
        turns=[[(0, 3), (6, 7)]],
    )
    assert result.by_function == {"length": [4], "length_2": [3], "exact_match": [1]}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("regex", "missing a required argument: 'pattern'"),
        ("regex('(')", "not a regular expression"),
        ("regex('a)", "Check the quotes"),
        ("regex(a, full=yes)", "full must be true or false"),
        ("regex(pattern=a{1,2})", "Quote a value that has a comma"),
        ("length(maximum=3)", "'maximum'. Its arguments are: target, min, max"),
        ("length(min=3, max=2)", "max must be a whole number, at least 3"),
        ("length(2, max=3)", "not both"),
        ("length(unit=bytes)", "unit must be"),
        ("exact_match", "'exact_match' needs the right answers.*has: label"),
        ("math(gold)", "in a column 'gold'"),
        ("classifier(a/b, output=odds)", "output must be one of"),
        ("lenght", "exact_match, regex, length, math, classifier"),
    ],
)
def test_mistakes_are_found_before_any_sample(spec, cause):
    with pytest.raises(UserError, match=cause):
        Rewards(spec).check(["prompt", "label"])


def judge(family="llama", labels=("BAD", "GOOD"), **overrides):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "max_position_embeddings": 32, "initializer_range": 0.5}
    settings = {"vocab_size": tiny.VOCAB_SIZE, "pad_token_id": 0, **sizes, **overrides}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, id2label=dict(enumerate(labels)), **settings)
    return AutoModelForSequenceClassification.from_config(config)


def logits(model, texts):
    """Each text alone, with no padding."""
    encode = tiny.tokenizer().encode
    with torch.no_grad():
        return torch.cat([model.eval()(torch.tensor([encode(text)])).logits for text in texts])


TEXTS = ["no", "a much longer one", "yes 12"]


@pytest.mark.parametrize("options", [{}, {"pad_token_id": None}, {"family": "bert"}])
def test_a_classifier_scores_a_batch_as_it_does_each_text(options):
    model = judge(**options)
    expected = logits(model, TEXTS)
    model.train()
    for label, output, column in [
        ("good", "logit", expected[:, 1]),
        (0, "probability", expected.softmax(1)[:, 0]),
        ("GOOD", "log_probability", expected.log_softmax(1)[:, 1]),
    ]:
        reward = Classifier(model, label=label, output=output, tokenizer=tiny.tokenizer())
        assert scores(reward, TEXTS).total == pytest.approx(column.tolist(), abs=1e-5)
    assert model.training


def test_a_reward_model_reads_the_conversation_by_any_of_its_names(tmp_path, monkeypatch):
    model = judge(labels=["score"])
    model.save_pretrained(tmp_path / "judge")
    tiny.tokenizer().save_pretrained(tmp_path / "judge")
    monkeypatch.chdir(tmp_path)
    loaded = AutoModelForSequenceClassification.from_pretrained("judge")
    expected = logits(model, ["pno", "<s>u:q</s><s>a:no</s>"])[:, 0]
    chat = [{"role": "user", "content": "q"}]
    for reward in ("judge", "classifier(model=judge)", loaded):
        found = [scores(reward, ["no"], prompt).metrics["reward/judge"] for prompt in ("p", chat)]
        assert found == pytest.approx(expected.tolist(), abs=1e-5)

    state = torch.get_rng_state()
    rewards = Rewards("classifier(judge, output=probability)", device="cpu")
    rewards.check(["prompt"])
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.chdir("/")
    assert value(rewards.specs[0], "no") == pytest.approx(float(expected[0].sigmoid()), abs=1e-5)


def test_a_long_text_loses_its_beginning_but_not_its_first_special_token():
    model, tokenizer = judge("bert"), tiny.tokenizer()
    assert value(Classifier(model, label=1, tokenizer=tokenizer), "") is None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    result = scores(Classifier(model, label=1, tokenizer=tokenizer), ["x" * 9 + "y" * 30, "z"])
    expected = logits(model, [f"<s>{'y' * 30}</s>", "<s>z</s>"])[:, 1]
    assert result.total == pytest.approx(expected.tolist(), abs=1e-5)
    assert result.metrics["classifier/truncated"] == 0.5


def test_a_reward_model_gets_special_tokens_once_and_no_reasoning():
    model, tokenizer = judge(labels=["score"]), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    seen = []
    model.register_forward_pre_hook(
        lambda _, __, given: seen.extend(given["input_ids"].tolist()), with_kwargs=True
    )
    chat = [{"role": "user", "content": "q"}]
    formatted = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    for prompt, expected in [
        (chat, "<s>u:q</s><s>a:no</s>"),
        (formatted, "<s>u:q</s><s>a:no</s>"),
        ("<s>q", "<s>qno"),
        ("q", "<s>qno"),
    ]:
        scores(Classifier(model, tokenizer=tokenizer), ["<think>yes</think>no"], prompt)
        assert seen.pop() == tiny.tokenizer().encode(expected)


def test_a_model_that_cannot_serve_is_refused_on_loading(tmp_path):
    tokenizer = tiny.tokenizer()
    for reward, cause in [
        (Classifier(judge(), tokenizer=tokenizer), "several outputs. Choose among BAD, GOOD"),
        (Classifier(judge(), label=2, tokenizer=tokenizer), "no label 2"),
        (Classifier(tiny.model(), label=0, tokenizer=tokenizer), "no sequence-classification"),
        (Classifier(tiny.save(tmp_path), label=0), "its scores would be random"),
        (f"classifier({tmp_path}/absent)", "no model folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            Rewards(reward, device="cpu").check(["prompt"])
