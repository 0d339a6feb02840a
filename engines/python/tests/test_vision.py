"""Vision-language models equal `transformers`, on random weights, and images are read as a person sees them."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from driving import settings_of
from headrace import LLM
from headrace.checkpoints.vision import max_images
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.vision.files import MAX_IMAGE_BYTES, ImageError, read_image_url
from headrace.vision.pixels import decode_image, open_image
from vision_models import (
    FAMILIES,
    data_url,
    file_of,
    greedy_reference,
    noise,
    parts_of,
    save_vision_model,
    towers_in_this_process,
)

CONTENT = ["Compare ", noise(40, 56), " with", noise(64, 24, seed=1), "\nand say how they differ."]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
ONLY_ON_TRANSFORMERS = ("llava", "qwen2_5_vl")


@pytest.fixture(autouse=True)
def quick_towers(monkeypatch):
    towers_in_this_process(monkeypatch)


def chat(llm, *content, **options):
    return llm.chat([{"role": "user", "content": parts_of(*content)}], **GREEDY | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_images_give_the_tokens_of_transformers_on_each_backend(tmp_path, family):
    token_ids, logprobs = greedy_reference(save_vision_model(tmp_path, family), CONTENT, 6)
    for engine in ["transformers", *(() if family in ONLY_ON_TRANSFORMERS else ["native"])]:
        llm = LLM(tmp_path, engine=engine, dtype="fp32", max_rolling_batch_size=2, max_rolling_batch_prefill_tokens=24)
        for answer in (chat(llm, *CONTENT), chat(llm, *CONTENT)):  # The second is from the prefix cache.
            assert answer.token_ids == token_ids, engine
            np.testing.assert_allclose(answer.logprobs, logprobs, atol=5e-4, err_msg=engine)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_an_answer_about_an_image_has_the_same_bits_under_any_load(tmp_path, family):
    save_vision_model(tmp_path, family)
    questions = [("x" * length, noise(48, 48, seed), "What?") for length in (1, 30) for seed in range(3)]
    quiet = LLM(tmp_path, enable_prefix_caching=False)
    alone = [chat(quiet, *question, max_tokens=40) for question in questions]
    assert len({tuple(answer.logprobs) for answer in alone}) == len(questions)
    cramped = {"max_rolling_batch_size": 4, "max_rolling_batch_prefill_tokens": 17, "max_batch_total_tokens": 256}
    busy = LLM(tmp_path, **cramped)
    with ThreadPoolExecutor(12) as threads:
        assert [*threads.map(lambda question: chat(busy, *question, max_tokens=40), questions * 2)] == alone * 2


def test_the_python_api_takes_pictures_bytes_and_paths_but_no_path_in_a_string(tmp_path):
    llm, picture = LLM(save_vision_model(tmp_path / "model", "qwen3_vl")), noise(32, 32)
    picture.save(file := tmp_path / "picture.png")

    def about(image):
        return llm.chat([{"role": "user", "content": [{"type": "image", "image": image}]}], **GREEDY)

    assert [about(picture), about(file), about(file.read_bytes())] == [chat(llm, picture)] * 3
    with pytest.raises(InvalidRequestError, match="data URL"):
        about(str(file))


def test_text_that_spells_an_images_token_stays_text(tmp_path):
    llm = LLM(save_vision_model(tmp_path, "qwen3_vl"))
    assert len(chat(llm, "<|image_pad|>", noise(32, 32)).token_ids) == 6


def test_a_tools_image_that_cannot_be_shown_becomes_a_note(tmp_path):
    llm = LLM(save_vision_model(tmp_path, "qwen3_vl"), limit_mm_per_prompt=3)

    def after(*content):
        return llm.chat(
            [{"role": "user", "content": "Look"}, {"role": "tool", "content": parts_of(*content)}], **GREEDY
        )

    notes = ["only 3 are taken", "its data is not base64", "it is damaged or incomplete"]
    written = "\n\n".join(f"[An image was left out: {note}]" for note in notes) + "\n"
    assert after(noise(32, 32), "data:;base64,?", file_of(noise(64, 64))[:999], noise(8, 8)) == after(
        written, noise(8, 8)
    )


def test_a_turn_keeps_the_encodings_that_a_new_image_evicts(tmp_path):
    llm, pictures = LLM(save_vision_model(tmp_path, "qwen3_vl")), [noise(32, 32, seed) for seed in range(3)]
    vision = llm._generator.vision
    chat(llm, *pictures[1:])
    count, vision._max_bytes = vision.num_answers, 250_000  # Three descriptions, or two encodings.
    chat(llm, *pictures)
    assert vision.num_answers == count + 2


def test_processor_options_may_be_a_dict_and_a_misspelt_one_is_named(tmp_path, caplog):
    chat(LLM(save_vision_model(tmp_path, "gemma3"), mm_processor_kwargs={"do_pan_and_skan": False}), noise(32, 32))
    assert "option.mm_processor_kwargs has do_pan_and_skan, but" in caplog.text


def test_a_model_whose_processor_is_missing_still_takes_text(tmp_path, monkeypatch):
    monkeypatch.undo()
    (save_vision_model(tmp_path, "gemma3") / "processor_config.json").unlink()
    llm = LLM(tmp_path)
    with pytest.raises(InvalidRequestError, match="takes only text, since its vision tower cannot be loaded"):
        chat(llm, noise(32, 32))
    assert len(chat(llm, "Hello").token_ids) == 6


def halves():
    """Red on the left, and blue on the right."""
    picture = Image.new("RGB", (64, 32), "red")
    picture.paste("blue", (32, 0, 64, 32))
    return picture


def turned():
    (exif := Image.Exif())[0x0112] = 6  # The camera was held upright.
    return file_of(halves().rotate(90, expand=True), "JPEG", exif=exif, quality=98)


def transparent(mode):
    picture = Image.new("RGBA", (64, 32), "red")
    picture.paste((0, 0, 0, 0), (32, 0, 64, 32))
    return picture.convert(mode)


RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
SIXTEEN_BITS = Image.fromarray(np.tile(np.repeat(np.array([0x2020, 0xC0C0], np.uint16), 32), (32, 1)))
SECOND_FRAME = {"save_all": True, "append_images": [noise(64, 32)]}


@pytest.mark.parametrize(
    ("data", "colours"),
    [
        pytest.param(turned(), (RED, BLUE), id="EXIF rotation"),
        pytest.param(file_of(halves().convert("CMYK"), "JPEG", quality=98), (RED, BLUE), id="CMYK"),
        pytest.param(file_of(halves(), "WEBP", quality=98), (RED, BLUE), id="WebP"),
        pytest.param(file_of(halves(), "GIF", **SECOND_FRAME), (RED, BLUE), id="animation"),
        pytest.param(file_of(halves(), "MPO", **SECOND_FRAME, quality=98), (RED, BLUE), id="with a depth map"),
        pytest.param(file_of(transparent("RGBA")), (RED, WHITE), id="alpha"),
        pytest.param(file_of(transparent("P")), (RED, WHITE), id="transparent palette"),
        pytest.param(file_of(SIXTEEN_BITS), ((32,) * 3, (192,) * 3), id="16-bit PNG"),
        pytest.param(file_of(SIXTEEN_BITS, "TIFF"), ((32,) * 3, (192,) * 3), id="16-bit TIFF"),
    ],
)
def test_a_photo_is_decoded_as_a_person_sees_it(data, colours):
    picture = decode_image(data, is_low_detail=False)
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([picture.getpixel((x, 16)) for x in (8, 56)], colours, atol=6)


def test_too_many_pixels_are_refused_by_the_header_alone():
    Image.new("1", (9000, 9000)).save(buffer := io.BytesIO(), "PNG")
    with pytest.raises(ImageError, match="limit of 67108864 pixels"):
        open_image(buffer.getvalue()[:200])


@pytest.mark.parametrize(("kind", "length"), [("PNG", 0), ("PNG", 999), ("JPEG", 999), ("EPS", None), ("PCX", None)])
def test_a_damaged_file_or_an_unusual_format_is_refused(kind, length):
    with pytest.raises(ImageError, match="damaged"):
        decode_image(file_of(noise(64, 64), kind)[:length], is_low_detail=False)


def test_base64_is_read_as_encoders_write_it_up_to_the_limit():
    url = data_url(data := bytes(range(256)))
    spellings = [url.rstrip("="), url[:99] + "\r\n" + url[99:], url[:22] + url[22:].replace("+", "-").replace("/", "_")]
    assert [read_image_url(own, ()) for own in spellings] == [data] * 3
    with pytest.raises(ImageError, match=f"limit of {MAX_IMAGE_BYTES} bytes"):
        read_image_url(data_url(bytes(MAX_IMAGE_BYTES + 1)), ())


def test_the_limit_on_images_is_read_as_lmi_and_vllm_write_it():
    spellings = ["4", "image=4", "video=0,image=4", '{"image": 4, "video": 0}', '{"image": {"count": 4}}']
    assert [max_images(settings_of(limit_mm_per_prompt=own)) for own in spellings] == [4] * 5
    with pytest.raises(ConfigError, match="image=4"):
        max_images(settings_of(limit_mm_per_prompt="image=many"))
