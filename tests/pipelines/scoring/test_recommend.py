import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model.config.schema import Schema
from pipelines import FfmError, fit, predict, recommend
from pipelines.cli.main import main
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, make_raw_tensors
from tests.pipelines.scoring.helpers import HISTORY, HOTELS, USERS

ITEM_COLUMNS = ["genres", "price", "item id"]
ROWS = pd.DataFrame(make_mixed_rows(60, seed=7))
CONTEXTS = ROWS[:12].drop(columns=[*ITEM_COLUMNS, "click"]).assign(visit=range(12))
ITEMS = ROWS[ITEM_COLUMNS].assign(sku=range(60))


def rank_with_predict(run, top, excluded=()):
    pairs = CONTEXTS.merge(ITEMS, how="cross")
    pairs = pairs.join(predict(run, pairs).probability)
    pairs = pairs[[pair not in excluded for pair in zip(pairs.visit, pairs.sku, strict=True)]]
    ranked = pairs.sort_values(["visit", "probability"], ascending=[True, False])
    return ranked.groupby("visit").head(top)


def assert_same_pairs(actual, expected):
    for name in ("visit", "sku"):
        assert actual[name].astype(int).tolist() == expected[name].tolist()
    np.testing.assert_allclose(actual.probability, expected.probability, rtol=1e-6)


def test_the_best_items_are_those_of_predict_without_the_excluded(mixed_run, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.scoring.top._CHUNK_ITEMS", 17)
    monkeypatch.setattr("pipelines.scoring.top._PRODUCT_CONTEXTS", 5)
    excluded = rank_with_predict(mixed_run, 2)[["visit", "sku"]][::3]
    contexts = pd.concat([CONTEXTS[:1].assign(age="old", visit=-1), CONTEXTS]).astype({"age": str})
    counts = recommend(mixed_run, contexts, ITEMS, tmp_path / "o.csv", top=3, exclude=excluded)
    actual = pd.read_csv(tmp_path / "o.csv")
    assert counts.rejected == 1 and actual.reason[0] == "'age' is not a number"
    assert_same_pairs(
        actual[1:], rank_with_predict(mixed_run, 3, set(map(tuple, excluded.to_numpy())))
    )
    assert actual["rank"][1:].tolist() == [1, 2, 3] * 12
    assert list(actual) == [*CONTEXTS, *ITEMS, "rank", "probability", "reason"]


@pytest.mark.parametrize(("model", "cross"), [("fm", ["user", "age"]), ("ffm", ["user", "genres"])])
def test_an_fm_and_a_model_with_a_cross_of_both_sides_recommend_too(tmp_path, model, cross):
    fields = {name: MIXED_SCHEMA["fields"][name] for name in ("user", "age", *ITEM_COLUMNS)}
    schema = {"label": "click", "fields": fields | {"pair": {"cross": cross}}}
    train = pd.DataFrame(make_mixed_rows(900, seed=0))
    fit(schema, train, tmp_path / "run", ROWS, model=model, k=4, l2=0.02, epochs=3, smooth=False)
    recommend(tmp_path / "run", CONTEXTS, ITEMS, tmp_path / "o.parquet", 4, keep=["sku", "visit"])
    assert_same_pairs(
        pd.read_parquet(tmp_path / "o.parquet"), rank_with_predict(tmp_path / "run", 4)
    )


def test_the_exported_vectors_multiply_to_the_logit(mixed_run):
    signatures = tf.saved_model.load(mixed_run / "model").signatures
    raw = make_raw_tensors(MIXED_SCHEMA, make_mixed_rows(9, seed=2, with_edge_cases=True))
    candidate_inputs = {Schema.load(MIXED_SCHEMA).input_names[name] for name in ITEM_COLUMNS}
    contexts = signatures["context_vector"](
        **{name: raw[name] for name in raw if name not in candidate_inputs}
    )
    items = signatures["candidate_vector"](**{name: raw[name] for name in candidate_inputs})
    logits = tf.reduce_sum(contexts["vector"] * items["vector"], axis=1)
    np.testing.assert_allclose(logits, signatures["explain"](**raw)["logit"], atol=1e-5)


def recommend_hotels(run, directory, catalog=HOTELS, top=3, **options):
    recommend(run, USERS, catalog, directory / "top.csv", top, **options)
    return read_hotels(directory / "top.csv")


def read_hotels(path):
    return pd.read_csv(path).groupby("user").hotel.agg(list).to_dict()


def test_a_history_excludes_its_pairs_whatever_else_has_changed(hotel_run, tmp_path, caplog):
    caplog.set_level("INFO", "pipelines")
    history = pd.concat([HISTORY, HISTORY])
    assert recommend_hotels(hotel_run, tmp_path, exclude=history) == {
        "u1": ["h5", "h4", "h3"],
        "u2": ["h7", "h6", "h5"],
    }
    assert "match 2 pairs on the columns 'user', 'hotel'" in caplog.text


def test_lists_of_items_are_expanded_and_a_context_with_no_item_gets_a_reason(hotel_run, tmp_path):
    exclusions = tmp_path / "exclusions"
    exclusions.mkdir()
    lists = pd.DataFrame({"user": ["u1", "u2", "u2"], "hotel": [list(HOTELS.hotel), [], None]})
    lists.to_parquet(exclusions / "lists.parquet")
    texts = pd.DataFrame({"USER": "u2", "Hotel": ["h7|h6", "['h5', 'h4']", "h3, h2"]})
    texts.to_csv(exclusions / "texts.csv", index=False)
    (exclusions / "unrelated.csv").write_text("user,hotel\nu9,h1\n")
    hotels = recommend_hotels(hotel_run, tmp_path, exclude=exclusions)
    assert hotels["u2"] == ["h1", "h0"]
    output = pd.read_csv(tmp_path / "top.csv")
    assert output.user.tolist() == ["u1", "u2", "u2"]
    assert output.reason[0] == "every item is excluded"
    assert output.loc[0, ["hotel", "rank", "probability"]].isna().all()


def test_exclusions_that_match_no_pair_fail_and_leave_no_output(hotel_run, tmp_path):
    (tmp_path / "clicks.csv").write_text("user,hotel\nu1,h7\n")
    (tmp_path / "empty.csv").write_text("user,hotel\n")
    (tmp_path / "orders.csv").write_text("user,hotel\nu1,7\n")
    paths = [tmp_path / name for name in ("clicks.csv", "empty.csv", "orders.csv")]
    with pytest.raises(FfmError, match=r"orders.csv match no pair .* 'user', 'hotel'"):
        recommend_hotels(hotel_run, tmp_path, exclude=paths)
    assert not (tmp_path / "top.csv").exists()


def test_the_key_option_names_the_identity_columns(hotel_run, tmp_path):
    catalog = pd.concat([HOTELS.assign(seller="x"), HOTELS.assign(seller="y")]).assign(item="room")
    history = pd.DataFrame({"user": ["u9"], "device": "phone", "hotel": "h7", "seller": "x"})
    arguments = ["recommend", f"--model={hotel_run}", f"--output={tmp_path}/top.csv", "--top=3"]
    for option, frame in {"input": USERS, "catalog": catalog, "exclude": history}.items():
        frame.to_csv(tmp_path / f"{option}.csv", index=False)
        arguments.append(f"--{option}={tmp_path}/{option}.csv")
    assert main([*arguments, "--key", "device", "hotel", "--key", "seller"]) == 0
    assert read_hotels(tmp_path / "top.csv")["u1"] == ["h7", "h6", "h6"]


def test_an_item_appears_once_with_its_best_row(hotel_run, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.scoring.top._CHUNK_ITEMS", 11)
    catalog = pd.concat([HOTELS, HOTELS[-1:], HOTELS[-1:], HOTELS.assign(price=HOTELS.price + 1)])
    pairs = USERS.merge(catalog, how="cross")
    pairs = pairs.join(predict(hotel_run, pairs)).sort_values("probability", ascending=False)
    expected = pairs.drop_duplicates(["user", "hotel"]).groupby("user").head(3)
    expected = expected.sort_values("user", kind="stable")
    recommend_hotels(hotel_run, tmp_path, catalog)
    output = pd.read_csv(tmp_path / "top.csv")
    columns = ["user", "hotel", "price"]
    assert output[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()


def test_tied_items_keep_the_catalogs_order(hotel_run, tmp_path):
    names = [f"new{index}" for index in np.random.default_rng(0).permutation(4999)]
    catalog = pd.DataFrame({"hotel": names, "city": "a", "price": 53.3})
    hotels = recommend_hotels(hotel_run, tmp_path, catalog, top=5, exclude=HISTORY[:0])
    assert hotels == {"u1": names[:5], "u2": names[:5]}
