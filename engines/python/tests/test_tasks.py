"""Tasks other than generation, in a dynamic batch and alone."""

import base64
import io
import json

import pytest
import transformers
from PIL import Image

from driving import responses_of, settings_of, submit_of
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.planning.machine import share_out
from headrace.tasks.media import with_media_decoded
from headrace.worker.services.built_in import load_model
from headrace.worker.services.formatting import unformatted
from tiny_models import BERT_SHAPE, SQUAD, save_bert


def served(folder, **options):
    model = load_model(folder, "m", settings_of(**options), share_out(settings_of()), unformatted)

    def answer(*bodies, headers=None):
        responses = responses_of(model.answer([submit_of(body, n, headers=headers) for n, body in enumerate(bodies)]))
        return [json.loads(body) if status == 200 else status for _, (status, body) in sorted(responses.items())]

    return answer


def rounded(value):
    return json.loads(
        json.dumps(value, default=lambda number: number.item()),
        parse_float=lambda text: pytest.approx(float(text), abs=1e-4),
    )


@pytest.mark.parametrize(
    ("head", "task", "parameters"),
    [
        ("BertForSequenceClassification", "text-classification", {}),
        ("BertForSequenceClassification", "text-classification", {"top_k": 2}),
        ("BertForSequenceClassification", "zero-shot-classification", {"candidate_labels": ["sea", "town"]}),
        ("BertForTokenClassification", "token-classification", {"aggregation_strategy": "simple"}),
        ("BertForMaskedLM", "fill-mask", {"top_k": 2}),
    ],
)
def test_each_request_gets_the_pipelines_own_json_alone_or_in_a_batch(tmp_path, head, task, parameters):
    folder = save_bert(tmp_path, head, id2label={0: "no", 1: "entailment"}, label2id={"no": 0, "entailment": 1})
    answer = served(folder, **({"task": task} if task.startswith("zero") else {}))
    inputs = ["A [MASK].", ["Rivers run to the [MASK].", "[MASK] is far"]]
    expected = [rounded(transformers.pipeline(task, str(folder))(text, **parameters)) for text in inputs]
    bodies = [{"inputs": text, "parameters": parameters} for text in inputs]
    assert [answer(body)[0] for body in bodies] == expected
    bad = [
        b"{",
        {"inputs": 5},
        {"inputs": "a", "parameters": 5},
        {"inputs": " " * 10**6 + "[MASK]", "parameters": parameters},
    ]
    assert answer(*bodies, *bad) == [*expected, 424, 424, 424, 424]


def test_a_pair_is_classified_or_with_one_label_ranked(tmp_path):
    pair = {"text": "a", "text_pair": "b"}
    (labelled,) = served(save_bert(tmp_path / "two", "BertForSequenceClassification"))({"inputs": pair})
    score, labels = served(save_bert(tmp_path / "one", "BertForSequenceClassification", num_labels=1))(
        pair, {"inputs": "a"}
    )
    assert (set(labelled[0]), len(score), set(labels[0])) == ({"label", "score"}, 1, {"label", "score"})


def test_return_all_scores_gives_every_label_in_the_models_order(tmp_path):
    answer = served(save_bert(tmp_path, "BertForSequenceClassification", num_labels=4))
    bodies = [
        {"inputs": inputs, "parameters": {"return_all_scores": True}} for inputs in ("a", [["a", "b"], ["c", "d"]])
    ]
    labels = [f"LABEL_{number}" for number in range(4)]
    assert [[[entry["label"] for entry in row] for row in rows] for rows in answer(*bodies)] == [[labels], [labels] * 2]


def test_an_image_is_sent_as_the_body_and_never_fetched(tmp_path):
    transformers.ViTForImageClassification(transformers.ViTConfig(**BERT_SHAPE, image_size=32)).save_pretrained(
        tmp_path
    )
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    picture, data, answer = Image.new("RGB", (40, 30), "teal"), io.BytesIO(), served(tmp_path)
    picture.save(data, "PNG")
    picture.save(tmp_path / "private.png")
    expected = rounded(transformers.pipeline("image-classification", str(tmp_path))(picture))
    assert answer(data.getvalue(), data.getvalue(), b"no image", headers={"Content-Type": "image/png"}) == [
        expected,
        expected,
        424,
    ]
    assert answer({"inputs": str(tmp_path / "private.png")}, {"inputs": ["http://127.0.0.1:1/a.png"]}) == [424, 424]
    assert answer({"inputs": base64.b64encode(data.getvalue()).decode()}) == [expected]
    model = load_model(tmp_path, "m", settings_of(), share_out(settings_of()), unformatted)
    Image.new("1", (6000, 6000)).save(blank := io.BytesIO(), "PNG")
    assert answer({"inputs": [base64.b64encode(blank.getvalue()).decode()] * 2}) == [424]
    chat = [{"role": "user", "content": [{"type": "image", "base64": str(tmp_path / "private.png")}]}]
    with pytest.raises(InvalidRequestError, match="not a URL or a path"):
        with_media_decoded([], {"text": chat})
    for place in (lambda path: {"inputs": path}, lambda path: {"inputs": [{"image": path}]}):
        paths = [str(tmp_path / name) for name in ("private.png", "missing.png")]
        present, missing = (responses_of(model.answer([submit_of(place(path))])) for path in paths)
        assert present == missing


def test_a_question_is_answered_from_anywhere_in_a_long_context():
    answer = served(None, model_id=SQUAD)
    short = {"question": "Where does the miller live?", "context": "The miller lives in Ely, by the river."}
    long = short | {"context": "Water turns the wheel all day. " * 150 + short["context"]}
    first, (second, third), several, bad = answer(
        short, {"inputs": [long, short]}, short | {"parameters": {"top_k": 2}}, {"question": "a"}
    )
    assert (first["answer"], first["start"], first["end"], 0.5 < first["score"] <= 1) == ("Ely", 20, 23, True)
    assert (long["context"][second["start"] : second["end"]], third, several[0], bad) == (
        "Ely",
        rounded(first),
        rounded(first),
        424,
    )


def test_an_unknown_task_stops_the_load(tiny_llama):
    with pytest.raises(ConfigError, match=r"option\.task=painting: there is no such task"):
        served(tiny_llama, task="painting")
