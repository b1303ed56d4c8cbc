from pipelines.cli.display import FORMATTERS, format_table


def test_a_table_aligns_text_and_numbers_and_escapes_control_characters():
    rows = [("a", 1234, 0.5), ("\x1b[2J", None, 1e-6)]
    assert format_table(("name", "rows", "loss"), rows).splitlines() == [
        "name        rows     loss",
        "a          1,234  0.50000",
        r"'\x1b[2J'      -    1e-06",
    ]


def test_an_explanation_sums_its_smallest_terms():
    terms = [{"name": f"term{index}", "effect": 0.25} for index in range(15)]
    rows = [
        {"file": "a.csv", "line": 2, "probability": 0.5, "logit": 3.75, "terms": terms},
        {"file": "a.csv", "line": 3, "reason": "'age' is not a number"},
    ]
    lines = FORMATTERS["explain"]({"rows": rows}).splitlines()
    assert lines[0] == "a.csv line 2: probability 0.50000"
    assert lines[-4] == "3 smaller terms  0.75000"
    assert lines[-1] == "a.csv line 3 cannot be scored: 'age' is not a number"
