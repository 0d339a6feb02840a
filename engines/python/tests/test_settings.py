import json
from pathlib import Path

import pytest

from driving import settings_of
from headrace.contracts.errors import ConfigError
from headrace.contracts.properties import read_properties
from headrace.contracts.settings import Setting, Settings

SAMPLES = json.loads(Path(__file__).with_name("properties.json").read_bytes())


def write(sample, folder):
    file = folder / "serving.properties"
    file.write_bytes(sample["text"].encode(sample.get("encoding", "UTF-8")))
    return file


@pytest.mark.parametrize("sample", [each for each in SAMPLES if "values" in each], ids=lambda each: each["name"])
def test_a_file_as_people_save_it_gives_the_clean_values(sample, tmp_path):
    settings = Settings(read_properties(write(sample, tmp_path)))
    spelled = {key: settings[key] for key in sample["values"]}
    spelled |= {key: json.dumps(value) for key, value in spelled.items() if isinstance(value, int)}
    assert spelled == sample["values"]


@pytest.mark.parametrize("sample", [each for each in SAMPLES if "error" in each], ids=lambda each: each["name"])
def test_an_unreadable_file_is_refused_with_its_cause(sample, tmp_path):
    file = write(sample, tmp_path)
    with pytest.raises(ConfigError) as caught:
        Settings(read_properties(file)).check()
    assert str(caught.value) == f"{file}: {sample['error']}"


def test_an_unknown_key_warns_and_suggests_the_nearest():
    assert list(settings_of(max_modle_len=5, colour="red", dtype="fp32").warnings()) == [
        "test: option.max_modle_len is not a setting of Headrace. Did you mean option.max_model_len?",
        "test: option.colour is not a setting of Headrace.",
    ]


def test_a_handlers_own_keys_warn_only_of_likely_slips():
    assert list(settings_of(modelid="a", colour="red", greeting='"hi" # short').warnings(has_handler=True)) == [
        "test: option.modelid is not a setting of Headrace. Did you mean option.model_id?",
        "test: the handler gets option.greeting as it is written, with its quotes or its comment.",
    ]


def test_a_value_loses_its_quotes_only_once():
    once = settings_of(model_id='"/data/run #2"')
    assert [each["option.model_id"] for each in (once.on("cpu"), once.with_value("engine", "MPI"))] == [
        "/data/run #2"
    ] * 2


def test_a_devices_key_wins_over_the_plain_one_of_its_own_rank_only():
    file = [Setting("gpu.minWorkers", "3", "file"), Setting("minWorkers", "2", "file")]
    assert [Settings(file).on(kind)["minWorkers"] for kind in ("gpu", "cpu")] == [3, 2]
    assert Settings([*file, Setting("min_worker", "4", "call")]).on("gpu")["minWorkers"] == 4
