"""`shardmill predict` against the trained Keras model on the shards."""

import json
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.special import softmax

import shardmill
from shardmill._beam_jobs.predict import predict as predict_in_beam
from shardmill._flows.cli import prediction
from shardmill.errors import DataError, ShardmillError, SpecError
from shardmill.reading.chunks import read_chunk
from shardmill.serving import bulk_model, scoring
from shardmill.serving.loaded_model import LoadedModel, in_calls
from shardmill.spec.load import make_spec
from tests.support.data.source_files import OTHER_WRITERS
from tests.support.runs.building import build
from tests.support.runs.commands import shardmill as command

BIG = 9007199254740993
SPEC = {
    "name": "test",
    "sources": [{"path": "train.parquet", "split": "train"}, {"path": "eval.parquet", "split": "eval"}],
    "label": {"column": "kind", "task": "multiclass"},
    "features": {"id": "keep", "size": "number", "class": "category", "tags": "category_list"},
    "train": {"epochs": 1},
    "gate": [],
}


def rows(count, seed):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "id": [None if n % 5 == 1 else BIG + n for n in range(count)],
            "size": pa.array(rng.normal(size=count), mask=rng.random(count) < 0.1),
            "class": rng.choice(["a", "b", ""], count),
            "tags": [["x", "y"][: n % 3] for n in range(count)],
            "kind": rng.choice(["cat", "dog", "eel"], count),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    pq.write_table(rows(200, 0), folder / "train.parquet")
    pq.write_table(rows(90, 1), folder / "eval.parquet")
    (folder / "pipeline.yaml").write_text(json.dumps(SPEC))
    return build(folder, SPEC, until="publish")


@pytest.fixture
def predict(monkeypatch):
    """In this process, which has TensorFlow loaded already."""
    monkeypatch.setattr(prediction.Worker, "__call__", lambda _, __, *arguments: predict_in_beam(*arguments))
    return prediction.predict


def model_scores(run):
    (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches("eval")
    model = keras.saving.load_model(f"{run.summary['training']}/model.keras")
    return np.asarray(model({name: batch[name] for name in model.input}))


@pytest.mark.training
def test_the_command_scores_unlabelled_files_in_order(trained, tmp_path):
    table = rows(90, 1).drop_columns("kind")
    for part in range(3):
        pq.write_table(table[part * 30 : part * 30 + 30], tmp_path / f"new-{part}.parquet")
    done = command(
        tmp_path, "predict", trained.spec.folder / "pipeline.yaml", "new-*.parquet", "-o", "out.parquet"
    )
    assert done.returncode == 0, done.stderr
    assert [line[:15] for line in done.stderr.splitlines() if not line.startswith("  predict ")] == [
        "✓ Wrote 90 rows"
    ]
    result, logits = pq.read_table(tmp_path / "out.parquet"), model_scores(trained)
    assert result.column_names == ["id", "prediction", "probability", "confidence", "classes"]
    assert result["id"].to_pylist() == table["id"].to_pylist()
    expected = softmax(logits, axis=1)
    np.testing.assert_allclose(result["probability"].to_pylist(), expected, atol=1e-5)
    assert result["prediction"].to_pylist() == [["cat", "dog", "eel"][n] for n in logits.argmax(axis=1)]
    np.testing.assert_allclose(result["confidence"], expected.max(axis=1), atol=1e-5)
    assert result["classes"].to_pylist() == [["cat", "dog", "eel"]] * 90
    assert json.loads(pq.read_metadata(tmp_path / "out.parquet").metadata[b"classes"]) == [
        "cat",
        "dog",
        "eel",
    ]
    assert sorted(path.name for path in tmp_path.iterdir() if "new" not in path.name) == ["out.parquet"]


@pytest.mark.training
@pytest.mark.parametrize("kind", OTHER_WRITERS)
def test_other_formats_get_the_trained_models_scores(trained, predict, tmp_path, kind):
    table = rows(90, 1)
    tags = [json.dumps(each) for each in table["tags"].to_pylist()]  # not every format has lists
    table = table.select(["size", "class"]).append_column("tags", [tags]).append_column("id", [range(90)])
    predict(trained.spec, str(OTHER_WRITERS[kind](table, tmp_path)), tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")["probability"].to_pylist()
    np.testing.assert_allclose(found, softmax(model_scores(trained), axis=1), atol=1e-5)


@pytest.mark.training
def test_unreadable_rows_keep_their_place_or_stop_the_job(trained, predict, tmp_path):
    data, output = tmp_path / "new.csv", tmp_path / "out.parquet"
    data.write_text(f"id,size,class,tags\n{BIG},1,a,[]\n2,big,a,[]\n3,,unseen,[]\n")
    with pytest.raises(DataError, match="At line 3, column 'size'"):
        predict(trained.spec, str(data), output)
    assert not output.exists()
    predict(make_spec({**SPEC, "checks": {"max_rejected": 0.5}}, trained.spec.folder), str(data), output)
    result = pq.read_table(output).to_pydict()
    assert result["id"] == [str(BIG), "2", "3"]
    for name in ("prediction", "probability", "confidence", "classes"):
        assert [each is None for each in result[name]] == [False, True, False]
    assert json.loads((tmp_path / "out.rejected.jsonl").read_text())["value"] == "big"


@pytest.mark.training
def test_the_published_features_are_used_when_the_spec_has_moved_on(trained, predict, tmp_path):
    spec = make_spec({**SPEC, "features": {"other": "number"}}, trained.spec.folder)
    predict(spec, str(trained.spec.folder / "eval.parquet"), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").shape == (90, 4)


@pytest.mark.training
def test_refusals(trained, predict, tmp_path):
    data = trained.spec.folder / "eval.parquet"
    with pytest.raises(SpecError, match="among the data"):
        predict(trained.spec, str(data), data)
    with pytest.raises(SpecError, match="written as Parquet"):
        predict(trained.spec, str(data), tmp_path / "out.csv")
    with pytest.raises(ShardmillError, match="no published model"):
        predict(make_spec(SPEC, tmp_path), str(data), tmp_path / "out.parquet")


@pytest.mark.training
def test_a_model_with_a_preprocessing_fn(tmp_path, predict):
    (tmp_path / "hook.py").write_text(
        "import tensorflow as tf, tensorflow_transform as tft\n"
        "def fn(raw):\n"
        "    return {'size': tft.scale_to_z_score(raw['size']),\n"
        "            'tags': tft.compute_and_apply_vocabulary(raw['tags'])}\n"
    )
    pq.write_table(rows(200, 0), tmp_path / "train.parquet")
    pq.write_table(rows(90, 1), tmp_path / "eval.parquet")
    run = build(
        tmp_path, {**SPEC, "features": {}, "transform": {"preprocessing_fn": "hook.py:fn"}}, until="publish"
    )
    pq.write_table(rows(90, 1).select(["size", "tags"]), tmp_path / "new.parquet")
    predict(run.spec, str(tmp_path / "new.parquet"), tmp_path / "out.parquet")
    logits = model_scores(run)
    found = pq.read_table(tmp_path / "out.parquet")["probability"].to_pylist()
    np.testing.assert_allclose(found, softmax(logits, axis=1), atol=1e-5)


@pytest.mark.training
def test_a_model_of_text_and_images(tmp_path, predict):
    rng = np.random.default_rng(0)
    for n in range(20):
        Image.fromarray(rng.integers(0, 256, (12, 9, 3), np.uint8)).save(tmp_path / f"{n}.png")
    table = pa.table(
        {
            "photo": [f"{n}.png" for n in range(20)],
            "remark": ["Very good!", None] * 10,
            "kind": ["a", "b", "c", "a"] * 5,
        }
    )
    for name in ("train", "eval"):
        pq.write_table(table, tmp_path / f"{name}.parquet")
    features = {"photo": {"type": "image", "shape": [8, 8, 3]}, "remark": "text"}
    run = build(tmp_path, {**SPEC, "features": features, "model": {"type": "mlp"}}, until="publish")
    predict(run.spec, str(tmp_path / "eval.parquet"), tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")["probability"].to_pylist()
    np.testing.assert_allclose(found, softmax(model_scores(run), axis=1), atol=1e-5)

    pq.write_table(pa.table({"photo": [[0] * 192], "remark": ["x"]}), tmp_path / "arrays.parquet")
    with pytest.raises(DataError, match="trained on image files"):
        predict(run.spec, str(tmp_path / "arrays.parquet"), tmp_path / "out.parquet")


def test_source_options_carry_over_unless_the_sources_disagree(tmp_path):
    for name in ("eu.csv", "us.csv", "new.csv"):
        (tmp_path / name).write_text("size\n1\n")
    sources = [
        {"path": f"{name}.csv", "missing": ["?"], "constants": {"region": name}} for name in ("eu", "us")
    ]
    spec, new = make_spec({**SPEC, "sources": sources}, tmp_path), str(tmp_path / "new.csv")
    assert prediction._source(spec, {"path": str(tmp_path / "us.csv")}).constants == {"region": "us"}
    with pytest.raises(SpecError, match="differ in `constants`"):
        prediction._source(spec, {"path": new})
    assert prediction._source(spec, {"path": new, "constants": {"region": "x"}}).missing == ["?"]


@pytest.mark.training
def test_a_kept_label_may_be_absent(trained, predict, tmp_path):
    spec = make_spec({**SPEC, "features": {**SPEC["features"], "kind": "keep"}}, trained.spec.folder)
    pq.write_table(rows(5, 1).drop_columns("kind"), tmp_path / "new.parquet")
    predict(spec, str(tmp_path / "new.parquet"), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["kind"].to_pylist() == [None] * 5


@pytest.mark.training
def test_kept_columns_keep_the_names_that_the_scores_would_add(trained, predict, tmp_path):
    kept = {name: {"type": "keep", "column": "id"} for name in ("confidence", "Classes")}
    spec = make_spec({**SPEC, "features": {**SPEC["features"], **kept}}, trained.spec.folder)
    predict(spec, str(trained.spec.folder / "eval.parquet"), tmp_path / "out.parquet")
    result = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert list(result) == ["id", *kept, "prediction", "probability", "confidence_", "classes_"]
    assert result["confidence"] == result["id"]
    assert result["confidence_"] == list(map(max, result["probability"]))


@pytest.mark.training
def test_wide_scores_come_in_small_batches_and_name_their_classes_once(
    trained, predict, tmp_path, monkeypatch
):
    # A row's outputs are three float32 probabilities, and the 8 bytes that refer to its class.
    monkeypatch.setattr(scoring, "_BATCH_BYTES", 40 * (3 * 4 + 8))
    monkeypatch.setattr(scoring, "_LISTED_CLASSES", 2)
    predict(trained.spec, str(trained.spec.folder / "eval.parquet"), tmp_path / "out.parquet")
    file = pq.ParquetFile(tmp_path / "out.parquet")
    assert [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)] == [40, 40, 10]
    assert file.schema_arrow.names == ["id", "prediction", "probability", "confidence"]
    assert json.loads(file.schema_arrow.metadata[b"classes"]) == ["cat", "dog", "eel"]
    found = file.read()["probability"].to_pylist()
    np.testing.assert_allclose(found, softmax(model_scores(trained), axis=1), atol=1e-5)


@pytest.mark.training
def test_a_model_knows_how_much_it_makes_of_a_row(trained):
    (batch,) = shardmill.Dataset.open(trained.summary["dataset"]).batches("eval")
    inputs = sum(batch[name][0].nbytes for name in ("size", "class", "tags", "tags_mask"))
    assert LoadedModel(trained.artifacts["evaluate"].folder / "model").made_bytes == inputs + 3 * 4 + 8


def test_a_call_is_sized_by_decoded_tokens_and_by_what_the_model_makes():
    def longest_call(cells, made_bytes=1):
        return max(map(len, in_calls(pa.record_batch({"x": cells}), made_bytes)))

    short, long = (pa.DictionaryArray.from_arrays(np.zeros(5000, np.int8), [b"x" * n]) for n in (1, 8000))
    assert longest_call(short) == 4096
    assert longest_call(long) * 8000 <= 2**19
    assert longest_call(pa.ListArray.from_arrays(np.arange(5001), long)) * 8000 <= 2**19
    assert longest_call(short, made_bytes=5000 * 4) * 5000 * 4 <= 2**23


@pytest.mark.training
def test_many_rows_pass_over_the_graph_and_get_its_answers(tmp_path, monkeypatch):
    pq.write_table(rows(200, 0), tmp_path / "train.parquet")
    pq.write_table(rows(9000, 1), tmp_path / "eval.parquet")
    spec = SPEC | {"model": {"type": "mlp"}, "dataset": {"float_dtype": "float16"}}
    run = build(tmp_path, spec, until="publish")
    folder = Path(run.summary["published_model"])
    typed = read_chunk(next(run.store.root.glob("ingest/*/*-eval.arrow")))
    usable = np.arange(len(typed)) != 5

    def scores(model):
        return pa.Table.from_batches(scoring.score_rows(model, typed, usable, ["id"]))

    expected = scores(LoadedModel(folder))
    monkeypatch.setattr(LoadedModel, "outputs_for", None)
    monkeypatch.setattr(bulk_model, "_PART_BYTES", 1)
    found = scores(bulk_model.BulkModel(folder))
    assert found.select(["id", "prediction"]) == expected.select(["id", "prediction"]) and len(found) == 9000
    probabilities = (each["probability"].combine_chunks().flatten() for each in (found, expected))
    np.testing.assert_allclose(*probabilities, atol=1e-6)
