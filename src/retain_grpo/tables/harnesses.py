"""The rows that lm-evaluation-harness and lighteval save. Both keep the problem in a record named `doc`."""

from collections.abc import Iterable, Iterator

from retain_grpo.tables.cells import Row, folded
from retain_grpo.tables.columns import ANSWER_COLUMNS
from retain_grpo.util.literals import structure_in


def plain_rows(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """The (place, row) pairs, with the fields of any `doc` as columns.

    lm-evaluation-harness saves the same responses once for each of a task's filters. Only the first filter's count.
    """
    first_filter = None
    for place, row in rows:
        if "doc_id" in row and "filter" in row:
            first_filter = first_filter or row["filter"]
            if row["filter"] != first_filter:
                continue
        doc = structure_in(row.get("doc"))
        yield place, _columns_of(folded(doc), "target" in row) | row if isinstance(doc, dict) else row


def _columns_of(doc: Row, has_target: bool) -> Row:
    if has_target:  # the task's own gold answer, which it made from the fields
        return {name: value for name, value in doc.items() if name not in ANSWER_COLUMNS}
    choices = doc.get("choices")
    if "gold_index" not in doc or not isinstance(choices, list):
        return doc
    # lighteval's `query` is the whole prompt, and its `choices` are the texts that a response is compared with.
    indices = doc["gold_index"] if isinstance(doc["gold_index"], list) else [doc["gold_index"]]
    golds = [choice for index, choice in enumerate(choices) if index in indices]
    return {"query": doc.get("query"), "answer": golds[0] if len(golds) == 1 else golds}
