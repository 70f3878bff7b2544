"""Images in the data: how they are read, checked and turned into a prompt's segment."""

import csv
import functools
import io
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig, SFTConfig, samples
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.image_files import ImageFile
from rl_engine.llm.data.prompts import Codec, PromptStream
from rl_engine.llm.model import tokenizer_loading
from rl_engine.llm.turns.environment import text_of
from rl_engine.llm.turns.transcript import Transcript
from tests.llm import tiny_vision
from tests.llm.tiny_vision import picture

A, B = picture(0), picture(1, (16, 40))
IMAGE = {"type": "image"}
SMALL = {"max_new_tokens": 4}
processor = functools.cache(tiny_vision.processor)


@functools.cache
def model_config(family):
    return tiny_vision.model(family).config


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": [text(x) if isinstance(x, str) else x for x in parts]}


def assistant(words):
    return {"role": "assistant", "content": words}


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def codec(family="qwen3_vl", config=None):
    config, made = config or GRPOConfig(**SMALL), processor(family)
    return Codec(made.tokenizer, model_config(family), config, processor=made)


def expected(family, chat, images, *, prompt=True):
    """What transformers' own processor gives."""
    made = processor(family)
    rendered = made.tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=prompt
    )
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    inputs = dict(made(text=[rendered], images=[images] if images else None, **options))
    del inputs["attention_mask"]
    return inputs.pop("input_ids")[0].tolist(), inputs


def assert_is(segment, ids, inputs):
    assert segment.ids == ids
    torch.testing.assert_close(dict(segment.media.inputs), inputs, rtol=0, atol=0)


@pytest.mark.parametrize("writes_bos", [False, True])
def test_a_chat_has_the_bos_that_the_processor_gives_it(writes_bos):
    made = tiny_vision.processor("mistral3")
    words = made.tokenizer
    words.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    made.chat_template = words.chat_template = words.chat_template.replace(
        "<s>", "<s>" * writes_bos
    )
    chats = [[user(IMAGE | {"image": A}, "hi")], [user("hi")]]
    options = {"add_generation_prompt": True, "tokenize": True}
    wanted = [list(made.apply_chat_template(chat, **options)[0]) for chat in chats]
    assert all(ids[0] == 1 != ids[1] for ids in wanted)

    own = Codec(words, model_config("mistral3"), GRPOConfig(**SMALL), processor=made)
    prompts = own.encode_all(load_prompts([{"prompt": chat} for chat in chats]), range(2))
    assert [prompt.segment.ids for prompt in prompts] == wanted
    rows = load_prompts([{"prompt": chat, "completion": [assistant("ok")]} for chat in chats])
    examples = Demonstrations(own, SFTConfig(), pairs=False).encode_all(rows, range(2))
    assert [sample.prompt_ids for (sample,) in examples] == wanted


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_prompt_is_what_the_processor_gives(family):
    chat = [user("a\n", IMAGE, "\nb", IMAGE), assistant("c"), user("d")]
    rows = [
        {"prompt": chat, "images": [A, B]},
        {"prompt": [{"role": "user", "content": "hi"}], "image": B},
        {"prompt": [user(IMAGE | {"image": B}, "hi")]},
        {"prompt": [user("hi")], "images": []},
    ]
    placed, plain, inline, without = codec(family).encode_all(load_prompts(rows), range(4))
    assert_is(placed.segment, *expected(family, chat, [A, B]))
    for prompt in (plain, inline):
        assert_is(prompt.segment, *expected(family, [user(IMAGE, "hi")], [B]))
    assert plain.segment.media.key == inline.segment.media.key != placed.segment.media.key
    assert without.segment.media is None
    assert without.segment.ids == expected(family, [user("hi")], [])[0]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
def test_text_that_spells_a_placeholder_stays_text(family, caplog):
    made = processor(family)
    words, spelt = made.tokenizer, f"x{made.image_token}y</s>{made.tokenizer.image_token}"
    rows = [{"prompt": [user(spelt, IMAGE, spelt)], "images": [A]}, {"prompt": [user(spelt)]}]
    shown, alone = codec(family).encode_all(load_prompts(rows), range(2))
    ids, inputs = expected(family, [user("=", IMAGE, "=")], [A])
    assert words.decode(shown.segment.ids) == words.decode(ids).replace("=", spelt)
    assert shown.segment.ids.count(words.image_token_id) == ids.count(words.image_token_id)
    assert words.image_token_id not in alone.segment.ids
    assert spelt in shown.text
    for name in filter(samples.is_per_token, inputs):
        is_image = [token == words.image_token_id for token in shown.segment.ids]
        assert shown.segment.media.inputs[name].tolist() == [is_image]
    assert caplog.text.count("stays text") == 1


def test_a_plain_text_prompt_places_its_own_images():
    data = load_prompts([{"prompt": "a<image>b", "image": A}])
    reference = processor("idefics3")(text=["a<image>b"], images=[[A]])["input_ids"][0]
    assert codec("idefics3").encode(data, 0).segment.ids == reference
    rows = [{"prompt": "a<image>b", "image": A}] * 2001 + [{"prompt": "ab", "image": A}]
    with pytest.raises(UserError, match=r"row 2001: .*1 image.*0 <image>.*--chat"):
        PromptStream(load_prompts(rows), codec("idefics3"), GRPOConfig(shuffle=False))


def write_table(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".csv":
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    else:
        import pyarrow as pa
        import pyarrow.parquet

        pa.parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize(
    ("name", "cell", "none"),
    [
        ("t.jsonl", {"images": ["in/a.png"]}, []),
        ("t.csv", {"Image": "in/a.png"}, ""),
        ("t.csv", {"images": ["in/a.png"]}, []),
        ("t.csv", {"image": "in/bare"}, ""),
        ("t.parquet", {"images": [{"bytes": encoded(A), "path": "gone.png"}]}, None),
        ("t.parquet", {"image": {"bytes": None, "path": "in/a.png"}}, None),
        ("dataset", {"image": A}, None),
    ],
    ids=range(7),
)
def test_every_form_of_data_gives_the_same_prompt(tmp_path, name, cell, none):
    (tmp_path / "in").mkdir()
    for file in ("a.png", "bare"):
        (tmp_path / "in" / file).write_bytes(encoded(A))
    rows = [{"prompt": "hi"} | cell, {"prompt": "hi"} | dict.fromkeys(cell, none)]
    if name == "dataset":
        source = pytest.importorskip("datasets").Dataset.from_list(rows)
    else:
        source = write_table(tmp_path / name, rows)
    data = load_prompts(source, GRPOConfig(chat=True))
    data.look_for_images()
    first, second = codec().encode_all(data, range(2))
    assert_is(first.segment, *expected("qwen3_vl", [user(IMAGE, "hi")], [A]))
    assert second.segment.media is None
    ((column, given),) = cell.items()
    (for_reward,) = first.row[column] if isinstance(given, list) else [first.row[column]]
    with for_reward if isinstance(for_reward, Image.Image) else Image.open(for_reward) as opened:
        assert opened.tobytes() == A.tobytes()


def test_no_row_loses_its_images_to_how_another_spells_them(tmp_path):
    A.save(tmp_path / "\xe9.png")
    cells = [{"image": None}, {"Image": "e\u0301.png"}, {"images": '["\xe9.png"]'}]
    data = load_prompts(write_table(tmp_path / "t.jsonl", [{"prompt": "a"} | x for x in cells]))
    assert list(data.images.facts) == [1, 2]
    inline = {"prompt": [user(IMAGE | {"image": A})], "image": "python:3.11"}
    assert len(load_prompts([inline]).images.facts[0]) == 1


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # It is stored a quarter turn to the left.
    return encoded(Image.fromarray(np.rot90(np.asarray(A))), exif=exif), np.asarray(A)


def with_palette():
    image = Image.fromarray(np.array([[0, 1]], dtype=np.uint8))
    image.putpalette([9, 8, 7, 1, 2, 3])
    return encoded(image, transparency=1), [[[9, 8, 7], [255] * 3]]


def deep_grey():
    image = Image.fromarray(np.array([[0, 100 * 257, 65535]], dtype=np.uint16))
    return encoded(image), [[[0] * 3, [100] * 3, [255] * 3]]


def translucent():
    image = Image.fromarray(np.array([[[0, 255], [0, 102], [0, 0]]], dtype=np.uint8))
    return encoded(image), [[[0] * 3, [153] * 3, [255] * 3]]


@pytest.mark.parametrize("make", [turned, with_palette, deep_grey, translucent])
def test_an_image_comes_out_as_a_person_sees_it(tmp_path, make):
    content, seen = make()
    for cell in (content, Image.open(io.BytesIO(content))):
        file = ImageFile(cell, tmp_path)
        image, digest = file.read()
        np.testing.assert_array_equal(image, seen)
        assert file.check() == (digest, *np.shape(seen)[:2])
        assert not image.getexif()


def test_a_jpeg_is_checked_at_its_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    facts = ImageFile(encoded(picture(0, (64, 48)), "JPEG", exif=exif), tmp_path).check()
    assert (facts.width, facts.height) == (48, 64)


def flipped_bit():
    content = bytearray(encoded(A, compress_level=0))
    content[len(content) // 2] ^= 1
    return bytes(content)


CHAT = [user(IMAGE, "hi")]
BAD = [
    ({"images": ["gone.png"]}, r"gone\.png does not exist"),
    ({"images": [encoded(A)[:-200]]}, "damaged or cut short"),
    ({"images": [encoded(picture(0, (64, 64)), "JPEG")[:-200]]}, "damaged or cut short"),
    ({"images": [flipped_bit()]}, "damaged"),
    ({"images": [b"<html>"]}, "none of the formats PNG, JPEG"),
    ({"images": [Image.new("1", (8000, 8000))]}, "8000 by 8000 pixels.*60,000,000"),
    ({"images": ["http://127.0.0.1:9/a.png"]}, "is a URL"),
    ({"prompt": [user({"type": "image_url", "image_url": {"url": "data:image/png,"}})]}, "a URL"),
    ({"images": [None]}, "an image must be a path"),
    ({"images": [A, B]}, "2 images, but its messages have 1 "),
    ({"images": []}, "0 images, but its messages have 1 "),
    ({"prompt": [user("hi")], "images": [A]}, "1 image, but its messages have 0 "),
    ({"prompt": [user(*[IMAGE] * 65)], "images": [A] * 65}, "the limit is 64"),
    ({"prompt": [*CHAT, user(IMAGE) | {"role": "assistant"}]}, "an assistant's message holds"),
    ({"prompt": [user({"type": "video"})]}, "video content"),
]


@pytest.mark.parametrize(("row", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_image_is_named_with_its_row(row, cause):
    with pytest.raises(UserError, match=f"data row 1: .*{cause}"):
        load_prompts([{"prompt": CHAT, "images": [A]}, {"prompt": CHAT} | row])


def test_images_that_would_be_trained_on_are_refused():
    reply = [user(IMAGE) | {"role": "assistant"}]
    with pytest.raises(UserError, match='row 0: "chosen" holds an image'):
        load_prompts([{"prompt": "a", "chosen": reply, "rejected": "b"}], kind="preferences")
    with pytest.raises(UserError, match=r'row 0: a "text" .* cannot have images'):
        load_prompts([{"text": "a", "image": A}], kind="completions")
    for result in (A, ["look", A], [IMAGE | {"image": "a.png"}]):
        with pytest.raises(UserError, match=r"tool 'f' returned .*image"):
            text_of(result, "tool 'f'")


def test_a_changed_image_changes_the_fingerprint_and_stops_a_run(tmp_path):
    A.save(tmp_path / "a.png")
    file = write_table(tmp_path / "t.jsonl", [{"prompt": CHAT, "image": "a.png"}])
    before = load_prompts(file)
    assert load_prompts(file).fingerprint == before.fingerprint
    picture(5).save(tmp_path / "a.png")
    assert load_prompts(file).fingerprint != before.fingerprint
    with pytest.raises(UserError, match=r"line 1: .*a\.png has changed"):
        codec().encode(before, 0)
    in_memory = [load_prompts([{"prompt": CHAT, "image": picture(x)}]) for x in (0, 0, 1)]
    assert in_memory[0].fingerprint == in_memory[1].fingerprint != in_memory[2].fingerprint


def test_the_start_prepares_few_images_and_keeps_no_pixels(monkeypatch):
    widths = random.Random(0).sample(range(16, 80), 64)
    data = load_prompts([{"prompt": CHAT, "image": picture(x, (x, 8))} for x in widths])
    lengths = [len(x.segment.ids) for x in codec().encode_all(data, range(64))]
    reads, read = [], ImageFile.read
    monkeypatch.setattr(ImageFile, "read", lambda self: reads.append(self) or read(self))

    def start(**settings):
        config = GRPOConfig(**SMALL, **settings)
        return PromptStream(data, codec(config=config), config).first_rows

    rows = start(max_prompt_tokens=max(lengths))
    assert {len(row.segment.ids) for row in rows} == {max(lengths)}
    assert rows[0].segment.media.inputs["pixel_values"].is_meta
    assert len(reads) == 3
    with pytest.raises(UserError, match=f"too long, {max(lengths)} tokens"):
        start(max_prompt_tokens=max(lengths) - 1)
    rows = start(max_prompt_tokens=min(lengths) + 1, long_prompts="skip")
    assert {len(row.segment.ids) for row in rows} == {min(lengths) + 1}
    assert len(reads) < 12


def test_a_size_that_the_processor_refuses_is_found_at_the_start():
    rows = [{"prompt": CHAT, "image": x} for x in [A] * 5 + [picture(0, (402, 2))]]
    with pytest.raises(UserError, match=r"row 5: .*402 by 2 pixels.*aspect ratio"):
        PromptStream(load_prompts(rows), codec(), GRPOConfig())


def examples(family, row, *, pairs=False):
    config = SFTConfig()
    encoder = Demonstrations(codec(family, config), config, pairs=pairs)
    return encoder.encode(load_prompts([row], kind="preferences" if pairs else "completions"), 0)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_each_turn_is_trained_once_with_the_images_before_it(family):
    chat = [user("q"), assistant("0"), user(IMAGE), assistant("1"), user("r"), assistant("2")]
    chat += [user(IMAGE, "s"), assistant("3")]
    example = examples(family, {"messages": chat, "images": [A, B]})
    trained = []
    for sample, (end, images) in zip(example, [(8, [A, B]), (6, [A]), (2, [])], strict=True):
        assert sample.ids == expected(family, chat[:end], images, prompt=False)[0]
        trained.append(processor(family).decode(np.array(sample.ids)[sample.loss_mask]))
    assert trained == ["3</s>", "1</s>2</s>", "0</s>"]
    assert_is(example[1].segments[0], *expected(family, chat[:3], [A]))
    assert example[2].media is None


def test_the_sides_of_a_pair_share_their_images():
    row = {"prompt": CHAT, "chosen": "yes", "rejected": "no<start_of_image>", "image": A}
    chosen, rejected = examples("gemma3", row, pairs=True)
    assert chosen.segments[0] is rejected.segments[0]
    assert_is(chosen.segments[0], *expected("gemma3", CHAT, [A]))
    words = processor("gemma3").tokenizer
    assert words.decode(rejected.completion_ids) == "no<start_of_image></s>"
    assert words.boi_token_id not in rejected.completion_ids


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
def test_a_first_observation_follows_the_images(family):
    rng, made = random.Random(0), codec(family)
    for _ in range(12):
        before, between, after, seen = (
            "".join(rng.choices("ab\n", k=rng.randrange(3))) for _ in "1234"
        )
        parts = [x for x in (before, IMAGE, between, IMAGE, after) if x]
        prompt = made.encode(load_prompts([{"prompt": [user(*parts)], "images": [A, B]}]), 0)
        opened = Transcript(made, GRPOConfig(**SMALL)).opening(prompt, seen)
        assert_is(opened.segment, *expected(family, [user(*parts, seen)], [A, B]))


def test_samples_keep_their_images_in_a_state_and_find_them_after_a_message():
    made = codec()
    prompt = made.encode(load_prompts([{"prompt": CHAT, "image": A}]), 0)
    opened = Transcript(made, GRPOConfig(**SMALL)).opening(prompt, "more")
    roots = prompt.segment, opened.segment
    own = [samples.Sample(samples.Segment([3], root, [0.0]), "stop", 0) for root in roots]
    message = json.loads(json.dumps(samples.to_state(own, pixels=False)))
    for again in (
        samples.from_state(samples.to_state(own)),
        samples.from_state(message, [prompt.segment.media]),
    ):
        for sample, root in zip(again, roots, strict=True):
            assert_is(sample.segments[0], root.ids, dict(root.media.inputs))
            assert sample.media.key == root.media.key


@pytest.mark.parametrize(
    ("family", "settings", "tokens"),
    [
        ("idefics3", {"do_image_splitting": False}, 4),
        ("qwen3_vl", {"max_pixels": 256}, 3),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}, 36),
    ],
)
def test_the_settings_of_the_processor_apply(tmp_path, family, settings, tokens):
    source = tiny_vision.save(tmp_path, family)
    made = tokenizer_loading.load_processor(None, source, settings)
    config = GRPOConfig(**SMALL, processor_kwargs=settings)
    encoder = Codec(made.tokenizer, model_config(family), config, processor=made)
    ids = encoder.encode(load_prompts([{"prompt": CHAT, "image": B}]), 0).segment.ids
    assert ids.count(made.tokenizer.image_token_id) == tokens
    with pytest.raises(UserError, match=r"has 'max_pixel', which .* does not take"):
        tokenizer_loading.load_processor(None, source, {"max_pixel": 1})
    with pytest.raises(UserError, match=r"refuses --processor-kwargs.*do_resize"):
        tokenizer_loading.load_processor(None, source, {"do_resize": "no"})


def shown(data):
    rows = load_prompts(data)
    return [image.tobytes() for image in rows.images.of(0, rows[0]).read()]


def test_a_placeholder_shows_the_image_that_its_index_names():
    def row(*indices):
        return [{"prompt": [user(*[IMAGE | {"index": i} for i in indices], "q")], "images": [A, B]}]

    assert shown(row(1, 0.0, 1)) == [B.tobytes(), A.tobytes(), B.tobytes()]
    assert shown(row(None, 1)) == [A.tobytes(), B.tobytes()]
    for indices in [(0, 0), (1, 2), (1, None), (1,), (-1, 0), ("1", "0"), (0.5, 1)]:
        with pytest.raises(UserError, match=r'row 0: .*"index"'):
            shown(row(*indices))


def test_the_mode_of_a_datasets_feature_applies(tmp_path):
    datasets = pytest.importorskip("datasets")
    grey, (chat, file) = datasets.Image(mode="L"), ([user(IMAGE, "q")], tmp_path / "a.parquet")
    one = datasets.Dataset.from_list([{"prompt": chat, "image": A}])
    listed = datasets.Dataset.from_list([{"prompt": chat, "images": [A]}])
    listed = listed.cast_column("images", datasets.List(grey))
    listed.to_parquet(file)
    assert shown(one) == [A.tobytes()]
    for data in (one := one.cast_column("image", grey), listed, listed.select([0, 0]), file):
        assert shown(data) == [one[0]["image"].convert("RGB").tobytes()] != [A.tobytes()]
    rows = load_prompts(one)
    assert rows.images.for_user(rows[0])["image"].mode == "L"
