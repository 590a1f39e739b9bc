"""Host lists, host files and config files, as people write and save them."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.launch.errors import UsageError
from hvdp.launch.files import decode
from hvdp.launch.hosts.lists import HostInfo, fill_hosts, parse_discovered, read_hostfile
from hvdp.launch.options.config import read_config
from hvdp.runner.common.util.hosts import get_host_assignments, parse_hosts

HOSTS = """\
# café's cluster
a slots=4
b:2   # MPICH's spelling

c
c
  d  slots = 1  max_slots=8
e max-slots=2
off slots=0
[fd00::1]:2
fd00::2 slots=3
me@f:1
"""
FILLED = {"a": 4, "b": 2, "c": 2, "d": 1, "e": 2, "fd00::1": 2, "fd00::2": 3, "me@f": 1}

CONFIG = """\
# café's settings
controller: MPI
params:
  fusion_threshold_mb: 32

  cache_capacity: "1e3"  # quoted
autotune:
timeline:
  filename: my timeline.json
  mark_cycles: yes
logging:
  level: info
  hide_timestamp: true
"""
SETTINGS = {
    "backend": "mpi",
    "fusion_threshold_mb": 32,
    "cache_capacity": 1000,
    "timeline_filename": "my timeline.json",
    "timeline_mark_cycles": True,
    "log_level": "INFO",
    "log_with_timestamp": False,
}

SAVED = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "one tab": lambda text: text.replace("\n  ", "\n\t", 1).encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def save(tmp_path):
    def write(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_reads_the_same(form, save):
    hosts = fill_hosts(read_hostfile(save(SAVED[form](HOSTS))), 17)
    assert hosts == [HostInfo(*entry) for entry in FILLED.items()]
    assert read_config(save(SAVED[form](CONFIG))) == SETTINGS


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_files_are_not_mistaken_for_another_encoding(encoding):
    texts = ["", "a", "ab", "me@n_1\n", "#####\n1.1.1.1", "#é\n10.0.0.1", "a\xa0slots=2\n", "# €5"]
    assert [decode(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize(
    ("word", "encoding"), [("实验", "gbk"), ("опыт", "cp1251"), ("é", "cp1252")]
)
def test_a_bad_byte_is_harmless_in_a_comment_and_refused_elsewhere(word, encoding, save):
    bad = word.encode(encoding)
    config = "timeline: # %b\n  filename: 'Müller #.json' # %b\n".encode() % (bad, bad)
    assert read_config(save(config)) == {"timeline_filename": "Müller #.json"}
    assert read_hostfile(save(b"#%b\na:2 #%b\n" % (bad, bad))) == [HostInfo("a", 2)]
    for read, content in [
        (read_config, b"timeline:\n  filename: %b.json\n"),
        (read_config, b"timeline:\n  filename: 'a #%b'\n"),
        (read_config, b"timeline:\n%bfilename: a\n"),
        (read_hostfile, b"a\n%b:2\n"),
        (read_hostfile, b"a\nb%bslots=2\n"),
    ]:
        with pytest.raises(UsageError, match=r"file:2: .*save it as UTF-8"):
            read(save(content % bad))
    with pytest.raises(ValueError, match="print it as UTF-8"):
        parse_discovered(decode(bad + b":2"))


def test_a_section_that_mixes_tabs_and_a_wider_indent_is_refused(save):
    with pytest.raises(UsageError, match="file:3: not valid YAML"):
        read_config(save("params:\n\tcache_capacity: 1\n    fusion_threshold_mb: 2\n"))


@pytest.mark.parametrize(
    ("text", "capacity"),
    [
        ("params: {<<: [*a, *b]}", 1),
        ("params: {<<: [*b, *a]}", 3),
        ("params: {<<: *b}", 3),
        ("params: {cache_capacity: 5, <<: *b}", 5),
        ("params: {<<: *b, cache_capacity: 5}", 5),
        ("c: &c {params: *b}\n<<: *c", 3),
        ("c: &c {params: *b}\n<<: [{params: {<<: [*a, *b], cache_capacity: 6}}, *c]", 6),
    ],
)
def test_own_keys_outrank_merged_ones_and_earlier_merges_later_ones(text, capacity, save, capsys):
    anchors = "a: &a {cache_capacity: 1, fusion_threshold_mb: 2}\n"
    text = f"{anchors}b: &b {{<<: *a, cache_capacity: 3}}\n{text}"
    assert read_config(save(text)) == {"cache_capacity": capacity, "fusion_threshold_mb": 2}
    assert capsys.readouterr().err == ""


@pytest.mark.timeout(60)
def test_files_that_would_take_a_naive_parser_hours(save):
    merges = [f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(1500)]
    text = "\n".join(["m0: &m0 {cache_capacity: 1, <<: *m0}", *merges, "params: *m1500"])
    assert read_config(save(text)) == {"cache_capacity": 1}
    assert read_hostfile(save("a" + " " * 1_000_000 + "slots=2")) == [HostInfo("a", 2)]
    assert parse_discovered("a" + "\t" * 1_000_000 + "slots=2") == ("a", 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b 4", "unexpected '4'"),
        ("b c", "unexpected 'c'"),
        ("b:2 slots=4", "two slot counts"),
        ("b slots=two", "not a whole number"),
        ("b slots=-1", "not a whole number"),
        ("b slots=1000000", "limit of 16384"),
        ("b slots=4 max_slots=2", "exceeds"),
        ("fd00::1:4", r"ambiguous: use \[fd00::1\]:4"),
        ("-oOption=x", "host name"),
        ("$(date)", "host name"),
    ],
)
def test_a_wrong_host_line_is_named(line, cause, save):
    with pytest.raises(UsageError, match=f"file:3: .*{cause}"):
        read_hostfile(save(f"a\n\n{line}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("controller: nccl", "file:1: controller: 'nccl' is not gloo or mpi"),
        ("params:\n  cache_capacity: -1", "file:2: params.cache_capacity: -1 is not from 0"),
        ("params:\n  cache_capacity: [1]", "file:2: .*single value"),
        ("params:\n  cache_capacity: 1\n  cache_capacity: 2", "file:3: .*twice"),
        ("params:\n  cache_capacity:1", "file:2: .*space after the colon"),
        ("params:\n  <<: 1", "file:2: params must hold"),
        ("a: b\n c: d", "file:2: not valid YAML"),
        ("a: b\n\x07", "file:2: not valid YAML"),
        ("[" * 1000, "nested too deeply"),
        ("controller: !!python/name:os.getcwd x", "is not gloo or mpi"),
        (b"\x7fELF\x02\x00\x00", "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_config_is_named(text, message, save):
    with pytest.raises(UsageError, match=message):
        read_config(save(text))


def test_an_unknown_key_gets_the_nearest_known_one(save, capsys):
    path = save("params:\n  fusion_treshold_mb: 1\n  cache_capacity: 2\nlevel: INFO\n")
    assert read_config(path) == {"cache_capacity": 2}
    first, second = capsys.readouterr().err.splitlines()
    assert "file:2" in first and first.endswith("params.fusion_threshold_mb")
    assert "file:4" in second and second.endswith("logging.level")


@pytest.mark.parametrize("read", [read_config, read_hostfile])
def test_an_absurd_file_is_refused_against_a_stated_limit(read, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(100 << 20)
    with pytest.raises(UsageError, match=r"over the limit of \d+ KiB"):
        read(str(tmp_path / "huge"))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("ab:[]= \t#,-01slot\n", max_size=20))
def test_any_host_list_is_read_or_refused_clearly(text):
    try:
        hosts = parse_hosts(text)
    except UsageError as error:
        assert "name:slots" in str(error)
    else:
        assert all(host.hostname[0] != "-" and host.slots >= 0 for host in hosts)


def test_ranks_fill_hosts_in_order():
    hosts = parse_hosts(" a:2 , b:2")
    slots = get_host_assignments(hosts, 2, 3)
    assert [(s.hostname, s.rank, s.local_rank, s.cross_size) for s in slots] == [
        ("a", 0, 0, 2),
        ("a", 1, 1, 1),
        ("b", 2, 0, 2),
    ]
    assert len(get_host_assignments(hosts, 1)) == 4
    with pytest.raises(ValueError, match=r"5 processes.*4 slots"):
        get_host_assignments(hosts, 5)
