import json

import pytest

from turnkeeper.config.cutting import cut, settings_files, without
from turnkeeper.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "path", "expected"),
    [
        ('{"a": 1, "b": 2}', "b", '{"a": 1 }'),
        ("{a: 1 /* , */, b: 2,}", "a", "{ /* , */ b: 2,}"),
        ("{a: {b: '}\\''}, b: 2} // b", "a.b", "{a: {}, b: 2} // b"),
        ('\ufeff{\r\n  a: "//",\r\n  "\\u0062": [{}],\r\n}', "b", '\ufeff{\r\n  a: "//",\r\n}'),
        ("{a: [1, [2], -.5e3]}", "a[1]", "{a: [1,  -.5e3]}"),
        ("{a: 1, a: 2}", "a", "{ }"),
        ("{a: 1}", "b", "{a: 1}"),
    ],
)
def test_only_the_setting_and_one_comma_go(text, path, expected):
    assert cut(text, path) == expected


def test_a_setting_is_cut_from_the_file_that_it_was_included_from(tmp_path):
    (tmp_path / "openclaw.json").write_text('{a: {$include: "a.json"}}')
    (tmp_path / "a.json").write_text('{"b": 1, "c": 2}')
    [root] = settings_files(tmp_path / "openclaw.json")
    assert json.loads(without([root["a"]["c"]])[tmp_path / "a.json"]) == {"b": 1}
    with pytest.raises(ConfigError, match="by hand"):
        without([root["a"]])
