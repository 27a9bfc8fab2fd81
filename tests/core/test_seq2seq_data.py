import numpy as np
import pytest

from examples import seq2seq_data as data

TEXT = "cat\tK AE T\nnaïve\tN AY IY V\n"
PAIRS = [(tuple("cat"), ("K", "AE", "T")), (tuple("naïve"), ("N", "AY", "IY", "V"))]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "pairs.tsv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.read_pairs(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n \n" + TEXT.replace("\n", "\n\t\n\n"),
        "\ufeffWord\tPronunciation\r\n" + TEXT,
        '"source_text"\t"Target"\n' + TEXT,
        "src\ttgt\n" + TEXT.replace("\nn", "\n\ufeffsrc\ttgt\nn"),
        TEXT.replace("\t", " \t ").replace("\n", "\t\t\n"),
        TEXT.replace("cat", '"cat"').replace("ï", "i\u0308"),
    ],
)
def test_the_ways_people_save_a_file_give_the_same_pairs(read, content):
    assert read(content) == PAIRS


def test_the_header_can_be_stated(read):
    assert read("Wort\tAussprache\n" + TEXT, header=True) == PAIRS
    assert read("in\tout\n" + TEXT, header=False)[0] == (tuple("in"), ("out",))
    assert read("word\tW ER D\n" + TEXT)[1:] == PAIRS


def test_columns_can_be_chosen(read):
    content = "id\tphonemes\tword\tnote\n1\tK AE T\tcat\tpet\n2\tN AY IY V\tnaïve\t\n"
    assert read(content, columns=(3, 2)) == PAIRS
    with pytest.raises(data.BadPairs, match=r"line 1: .*--columns"):
        read(content)
    with pytest.raises(data.BadPairs, match="line 3"):
        read(content, columns=(3, 4))


def test_quotation_marks_and_rare_line_separators_are_text(read):
    found = read('"a" "b"\t"say ""x"""\n"c\td\u2028e\n', symbols="characters")
    assert [tuple(map("".join, pair)) for pair in found] == [
        ('"a" "b"', 'say "x"'),
        ('"c', "d\u2028e"),
    ]


@pytest.mark.parametrize(
    "line", ["dog D AO G", "dog\t", "\tD AO G", "a\tb\tc", "a\t" + "b " * 1001]
)
def test_a_malformed_line_is_named_by_its_number(read, line):
    with pytest.raises(data.BadPairs, match=r"pairs\.tsv, line 5: expected .* Received: "):
        read(f"source\ttarget\r\n\r\n{TEXT}{line}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "line 2: expected text in UTF-8.*the byte 0xef"),
        (b"\xef\xbb\xbfa\tb\n\xe9\tc", "line 2: expected text in UTF-8.*the byte 0xe9"),
        (TEXT.encode("utf-16"), "expected text in UTF-8.*Received: UTF-16"),
        (TEXT.encode("utf-16-le"), "expected text in UTF-8.*Received: UTF-16"),
        ("", "at least two different sources"),
        ("a\tb\na\tc\n", "at least two different sources"),
    ],
)
def test_an_unusable_file_is_refused(read, content, message):
    with pytest.raises(data.BadPairs, match=message):
        read(content)


def test_the_command_line_reports_a_missing_file_without_a_traceback(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        data.task_from("", ["--pairs", str(tmp_path / "none.tsv")])
    assert "none.tsv cannot be read" in capsys.readouterr().err


def test_held_out_sources_are_not_trained_on_and_the_error_rate_counts_edits():
    pairs = [(tuple(str(n % 50)), tuple("abc"[: n % 3 + 1])) for n in range(100)]
    task = data.Task(pairs, batch_size=8, seed=0, limit=None)
    held_out, training = (
        [pair for batch in part for pair in batch.pairs] for part in (task.held_out, task.training)
    )
    assert sorted(held_out + training) == sorted(pairs)
    assert not {source for source, _ in held_out} & {source for source, _ in training}
    always_a = [*task.target.encode(("a",)), data.END, data.END]
    rate = task.report(lambda source, _: np.tile(always_a, (len(source), 1)), "symbol", 2)
    assert rate == pytest.approx(1 - len(held_out) / sum(len(target) for _, target in held_out))
    assert data.edit_distance(tuple("kitten"), tuple("sitting")) == 3
