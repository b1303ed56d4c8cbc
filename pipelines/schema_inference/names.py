"""What a column's name suggests about its values."""

import re

_ID_WORDS = {
    "id", "ids", "uid", "uuid", "guid", "key", "code", "zip", "zipcode", "postcode", "sku", "hash",
    "isbn", "ean", "upc",
}  # fmt: skip
# A whole name, or the last word of one, that stands for an id: `user`, `order_no`.
_ENTITY_NAMES = {"user", "item", "customer", "product", "movie", "ad", "campaign", "account"}
_SERIAL_SUFFIXES = {"no", "nr", "number"}
# Any other word that ends in "id" is a compound, such as `userid`.
_WORDS_ENDING_IN_ID = (
    r".*(paid|bid|valid|acid|grid|brid|roid|fluid|liquid|solid|lipid|humid|rapid|covid|void)"
    r"|[mkl]id|[rs]?aid"
)
_CODE_WORDS = {"type", "kind", "category", "class", "status", "group", "pos", "position", "region"}
_QUANTITY_WORDS = {
    "age", "amount", "balance", "budget", "bytes", "cents", "cost", "count", "days", "distance",
    "duration", "elapsed", "hours", "income", "latency", "length", "millis", "minutes", "ms", "n",
    "num", "population", "price", "revenue", "salary", "sec", "seconds", "secs", "size", "time",
    "total", "year", "years",
}  # fmt: skip
_TIME_WORDS = {"ts", "dt", "day", "hour", "at", "epoch", "when", "created", "updated"}
_TIME_SUFFIXES = ("time", "timestamp", "date")
_EVENT_WORDS = {"event", "impression", "request", "log", "server", "unix", "utc"}
_ATTRIBUTE_TIME_PREFIXES = (
    "signup", "signed", "regist", "join", "birth", "dob", "since", "install", "release", "publish",
    "launch", "expir", "first", "last", "prev",
)  # fmt: skip


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a snake-case, camel-case or dotted name."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)]


def suggests_id(name: str) -> bool:
    """Whether a name is that of an identifier, and not of a count of them such as `num_ids`."""
    words = split_words(name)
    if not words or words[0] in ("n", "num") or words[-1] in _QUANTITY_WORDS:
        return False
    last_word = words[-1]
    if last_word.endswith("id") and not re.fullmatch(_WORDS_ENDING_IN_ID, last_word):
        return True
    if len(words) == 1 and last_word in _ENTITY_NAMES:
        return True
    return last_word in _SERIAL_SUFFIXES or not _ID_WORDS.isdisjoint(words)


def suggests_code(name: str) -> bool:
    """Whether a name is that of a category."""
    return not _CODE_WORDS.isdisjoint(split_words(name))


def suggests_quantity(name: str) -> bool:
    """Whether a name is that of an amount."""
    return not _QUANTITY_WORDS.isdisjoint(split_words(name))


def suggests_time(name: str) -> bool:
    """Whether a name is that of a timestamp."""
    return any(map(_is_time_word, split_words(name))) or suggests_attribute_time(name)


def suggests_event_time(name: str) -> bool:
    """Whether a name says only when the row happened: `ts`, `event_time`."""
    words = split_words(name)
    is_generic = all(word in _EVENT_WORDS or _is_time_word(word) for word in words)
    return bool(words) and is_generic and not suggests_attribute_time(name)


def suggests_attribute_time(name: str) -> bool:
    """Whether a name is that of a user's or an item's date: `signup`, `birth_date`."""
    return any(word.startswith(_ATTRIBUTE_TIME_PREFIXES) for word in split_words(name))


def _is_time_word(word: str) -> bool:
    return word in _TIME_WORDS or word.endswith(_TIME_SUFFIXES)
