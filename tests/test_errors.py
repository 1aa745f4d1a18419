import pickle

import pytest

from replique.errors import ContextLengthError, Message, Setting, StartupError

ERROR = StartupError(
    "/data/--tp-size is too large; ",
    Message("raise ", Setting("--tp-size")),
    " or use ",
    Setting("--device", "cpu"),
)


def test_settings_are_shown_as_flags_or_as_keywords_and_other_text_stays():
    assert str(ERROR) == "/data/--tp-size is too large; raise --tp-size or use --device cpu"
    keywords = "/data/--tp-size is too large; raise tp_size or use device='cpu'"
    assert ERROR.message.with_keywords() == keywords


@pytest.mark.parametrize("error", [ERROR, ContextLengthError.of("prompt", "is long", 8, "cut it")])
def test_an_error_comes_back_whole_from_a_process_pool(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))
