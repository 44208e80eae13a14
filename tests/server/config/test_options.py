import logging
import os
import re
import subprocess
import sys

import pytest

from apex_replay import InvalidInput
from apex_replay_core.net import address
from apex_replay_server import Server
from apex_replay_server.config import changing, config_file
from apex_replay_server.config.memory_limit import memory_limit_bytes
from apex_replay_server.config.options import load
from apex_replay_server.config.variables import warn_of_strays
from support import COMMAND, running


def table(keywords=(), environment=(), name="replay"):
    return load(dict(keywords), dict(environment)).tables[name].resolved()


def test_the_defaults():
    assert load({}, {}).service.model_dump(include={"host", "port", "shards"}) == {
        "host": "127.0.0.1",
        "port": 50051,
        "shards": 1,
    }
    wanted = {"capacity": 2_000_000, "hard_capacity": 2_500_000, "min_size": 1, "trim_every": 100}
    wanted |= {"sampler": "proportional", "alpha": 0.6, "epsilon": 1e-6}
    assert table().items() >= wanted.items()
    assert "priority_clip" not in table()


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    path = tmp_path / "replay.toml"
    path.write_text(
        "capacity = 10\nalpha = 0.1\nmin-size = 1\ntrim_every = 0\n"
        "[tables.replay]\nalpha = 0.2\nmin_size = 2"
    )
    environment = {
        "APEX_REPLAY_CONFIG": str(path),
        "APEX_REPLAY_CAPACITY": "20",
        "APEX_REPLAY_ALPHA": "0.3",
    }
    found = table({"capacity": "30", "alpha": None}, environment)
    assert [found[name] for name in ("capacity", "alpha", "min_size", "trim_every")] == [
        30,
        0.3,
        2,
        0,
    ]


@pytest.mark.parametrize(
    "count",
    [
        "2000000",
        "2_000_000",
        "2,000,000",
        "2e6",
        "2E+6",
        "2M",
        "2m",
        " 2 M ",
        "2000k",
        "0.002G",
        2e6,
    ],
)
def test_counts_as_people_type_them(count):
    assert table({"capacity": count})["capacity"] == 2_000_000


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Replay-0.svc", "replay-0.svc:50051"),
        (" GRPC://10.0.0.1:7/ ", "10.0.0.1:7"),
        ("[::1]:7", "[::1]:7"),
        ("[::1]", "[::1]:50051"),
        ("a:1, grpc://b:2,", "a:1,b:2"),
    ],
)
def test_addresses_as_people_type_them(text, wanted):
    assert ",".join(map(str, address.parse(text))) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    text = '# café\nShards = 2\n[Tables.Demos]\nMIN-SIZE = "5K"\nsampler = "Proportional"\n'
    (tmp_path / "a b.toml").write_text(text, encoding, newline=newline)
    options = load({"config": tmp_path / "a b.toml"}, {})
    assert (options.service.shards, list(options.tables)) == (2, ["Demos"])
    assert options.tables["Demos"].min_size == 5000


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ("8GiB", 2**33),
        ("8gi", 2**33),
        ("8G", 8e9),
        ("8 GB", 8e9),
        ("15.5kb", 15_500),
        ("1e9", 1e9),
        (70_000, 70_000),
    ],
)
def test_sizes_as_people_type_them(size, wanted):
    assert load({"Max-Bytes": size}, {}).tables["replay"].max_bytes == wanted


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "5000\n", "pod/box/memory.max": "max\n"}),
        ("0::/unseen/from/inside", {"memory.max": "5000"}),
        (
            "3:cpu:/\n4:memory:/box",
            {
                "memory/box/memory.limit_in_bytes": "5000",
                "memory/memory.limit_in_bytes": str(2**63),
            },
        ),
        ("0::/box", {"box/memory.max": "max\n", "box/memory.high": "5000\n"}),
        ("0::/pod/box", {"pod/memory.high": "5000\n", "pod/box/memory.max": "6000\n"}),
        ("0::/box", {"box/memory.max": "5000\n", "box/memory.high": "max\n"}),
        (
            "4:memory:/ecs/task/box",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/memory.stat": "rss 7\nhierarchical_memory_limit 5000\n"
                "hierarchical_memsw_limit 9000\ntotal_rss 7\n",
            },
        ),
    ],
)
def test_the_memory_limit_follows_the_container(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit_bytes(tmp_path) == 5000


def test_variables_that_kubernetes_injects_are_ignored(caplog):
    environment = {
        "APEX_REPLAY_PORT": "tcp://10.0.0.1:50051",
        "APEX_REPLAY_SERVICE_HOST": "10.0.0.1",
        "APEX_REPLAY_PORT_50051_TCP_ADDR": "10.0.0.1",
        "APEX_REPLAY_HEADLESS_SERVICE_PORT_GRPC": "50051",
        "APEX_REPLAY_SEED": "",
        "APEX_REPLAY_AUTH_SERVICE_HOST": "10.0.0.2",
        "APEX_REPLAY_HTTP_PORT": "udp://10.0.0.3:53",
        "APEX_REPLAY_ENV_APEX_REPLAY_TOKEN": "of a linked container",
        "APEX_REPLAY_KERNELS": "c",
        "APEX_REPLAY_SERVER": "the user's own",
    }
    with caplog.at_level(logging.WARNING):
        assert load({}, environment) == load({}, {})
        warn_of_strays(environment)
    assert [record.getMessage() for record in caplog.records] == [
        "'APEX_REPLAY_SERVER' is ignored, being no option"
    ]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("TOKENFILE", "Did you mean APEX_REPLAY_TOKEN_FILE?"),
        ("TOKNE", "Did you mean APEX_REPLAY_TOKEN?"),
        ("CAPCITY", "Did you mean APEX_REPLAY_CAPACITY?"),
        ("DATA", "Did you mean APEX_REPLAY_DATA_DIR?"),
        ("TLS_CA", "Did you mean APEX_REPLAY_TLS_C"),
        ("PASSWORD", "set APEX_REPLAY_TOKEN"),
    ],
)
def test_a_misspelt_variable_is_refused_without_its_value(name, advice):
    with pytest.raises(InvalidInput, match=f"APEX_REPLAY_{name} .*{re.escape(advice)}") as caught:
        load({}, {f"APEX_REPLAY_{name}": "hunter2"})
    assert "hunter2" not in str(caught.value)


def test_the_images_defaults_rank_below_a_config_file(tmp_path):
    image = {"APEX_REPLAY_IMAGE_HOST": "0.0.0.0", "APEX_REPLAY_IMAGE_DATA_DIR": str(tmp_path / "a")}
    (file := tmp_path / "replay.toml").write_text(f"host = '::1'\ndata_dir = '{tmp_path / 'b'}'")

    def found(keywords, environment):
        service = load(keywords, image | environment).service
        return service.host, service.data_dir

    assert found({}, {}) == ("0.0.0.0", tmp_path / "a")
    assert found({"config": file}, {}) == ("::1", tmp_path / "b")
    assert found({"config": file}, {"APEX_REPLAY_HOST": "::"}) == ("::", tmp_path / "b")
    assert found({}, {"APEX_REPLAY_DATA_DIR": ""}) == ("0.0.0.0", None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"capcity": 5}, "'capcity' is not an option here; did you mean 'capacity'?"),
        ({"capacity": "2,5M"}, "capacity is '2,5M': must be a whole number"),
        ({"capacity": "1.5"}, "capacity is '1.5': must be a whole number"),
        ({"capacity": "500.000"}, "capacity is '500.000': has a point that may be a decimal"),
        ({"max_bytes": "1.500 MB"}, "as in 1500MB"),
        ({"capacity": "0,500M"}, "capacity is '0,500M': must be a whole number"),
        ({"min_size": 10**5000}, "min_size is a number of thousands of digits"),
        ({"seed": "9" * 5000}, "99': must be a whole number"),
        ({"max_bytes": 8}, "max_bytes is 8: must be at least 10,000 bytes"),
        ({"max_disk_bytes": "4096"}, "write the unit"),
        ({"capacity": True}, "capacity is True"),
        ({"capacity": float("nan")}, "capacity is nan"),
        ({"capacity": 0}, "capacity is 0: must be greater than or equal to 1"),
        ({"capacity": 2, "shards": 3}, "too few for 3 shards"),
        ({"capacity": 10, "hard_capacity": 9}, "hard_capacity is 9"),
        ({"capacity": 10, "min_size": 11}, "min_size is 11"),
        ({"min_size": 1, "min-size": 2}, "given twice"),
        ({"alpha": "0,6"}, "alpha is '0,6': must be a valid number"),
        ({"alpha": "nan"}, "alpha is 'nan': must be a finite number"),
        ({"epsilon": -1}, "epsilon is -1"),
        ({"priority_clip": 0}, "priority_clip is 0"),
        ({"sampler": "proportinal"}, "did you mean 'proportional'?"),
        ({"host": "localhost:5"}, "the port is an option of its own"),
        ({"port": 65535, "shards": 2}, "would pass port 65535"),
        ({"peers": "a,b"}, "peers and shard_index go together"),
        ({"peers": "a,a", "shard_index": 0}, "each shard once"),
        ({"peers": "a,b", "shard_index": 2}, "numbered 0 to 1"),
        ({"peers": "a,b", "shard_index": 0, "shards": 2}, "shards must be 1"),
        ({"tables": {"../x": {}}}, "the table name '../x'"),
        ({"tables": {"x": {"port": 1}}}, "'port' is not an option here"),
        ({"tables": {"x": {"alpha": 9}}}, "table 'x': alpha is 9"),
        ({"max_bytes": "8 gigs"}, "max_bytes is '8 gigs': must be a number of bytes"),
        ({"max_bytes": "1e30"}, "max_bytes is '1e30': must be less than"),
        ({"config": "~replay.toml"}, "cannot read the config file ~replay.toml: No such file"),
        ({"capacity": "2MB"}, "capacity is '2MB'"),
        ({"sampler": "fifo", "max_uses": 2}, "takes no max_uses and no evict"),
        ({"sampler": "fifo", "evict": "priority"}, "takes no max_uses and no evict"),
        ({"evict": "priorty"}, "did you mean 'priority'"),
        ({"max_uses": 0}, "max_uses is 0: must be greater than or equal to 1"),
        ({"max_uses": 2, "samples_per_insert": 2.5}, "lower samples_per_insert or raise max_uses"),
        ({"writable": "policy,obs.camera"}, "has 'obs.camera', but obs, next_obs"),
        ({"writable": ["next_obs[0]"]}, "cannot be written"),
        ({"writable": [3]}, "must be names of fields"),
        ({"sampler": "fifo", "samples_per_insert": 1}, "gives each item once"),
        ({"ratio_tolerance": 5}, "needs samples_per_insert"),
        ({"samples_per_insert": 8, "ratio_tolerance": 7}, "both sides could wait"),
        ({"config": "missing.toml"}, "cannot read the config file missing.toml: No such file"),
    ],
)
def test_a_wrong_option_is_named(keywords, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        load(keywords, {})


def test_an_error_says_where_the_value_came_from(tmp_path):
    with pytest.raises(InvalidInput, match=r"shards \(from APEX_REPLAY_SHARDS\) is 'two'"):
        load({}, {"APEX_REPLAY_SHARDS": "two"})
    path = tmp_path / "replay.toml"
    for content, message in {
        b"aplha = 1": r"'aplha' \(in .*replay.toml\).*did you mean 'alpha'",
        b"alpha = 1\ncapacity = 2M": "not TOML.*line 2.*needs quotes",
        b"# caf\xe9": "not UTF-8",
        b"tables = 1": r"as \[tables.NAME\]",
    }.items():
        path.write_bytes(content)
        with pytest.raises(InvalidInput, match=message):
            load({"config": path}, {})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("capacity = 2M", "Text needs quotes, as in"),
        ("host = 0.0.0.0", "Text needs quotes, as in"),
        ("peers = [a, b]", "Text needs quotes, as in"),
        (r"data_dir = C:\runs", "single ones keep a path's backslashes"),
        (r'data_dir = "C:\Users\me"', "a backslash starts an escape"),
        ('sampler = "rank', "The closing quote is missing"),
        ("sampler = \u201crank\u201d", "Quotes must be straight ones"),
        ('peers = ["a",', "A quote or a bracket is never closed"),
        ("salvage = True", "true and false in lower case"),
        ("seed = None", "To keep an option's default"),
        ("seed =", "Give the option a value"),
        ("epsilon = .5", "Write a number as"),
        ("capacity = 2,000,000", "Write a number as"),
        ("capacity: 5", "with no colon"),
        ('{"capacity": 5}', "not in JSON"),
        ("capacity =\xa05", "no-break or other special spaces"),
        ("; a note", "A comment starts with #"),
        ("alpha = 2", "Give each option and each [section] once"),
        ("[tables.demos", "at the end of a table declaration"),
    ],
)
def test_a_mistake_in_toml_gets_the_advice_that_fits_it(tmp_path, line, advice, newline):
    (tmp_path / "replay.toml").write_text(f"alpha = 1\n{line}", "utf-8", newline=newline)
    with pytest.raises(InvalidInput, match=f"is not TOML.*{re.escape(advice)}") as caught:
        load({"config": tmp_path / "replay.toml"}, {})
    assert ("Text needs quotes, as in" in str(caught.value)) == ("Text needs" in advice)


@pytest.mark.parametrize("option", ["data_dir", "token_file", "tls_cert", "tls_client_ca"])
@pytest.mark.parametrize("path", [r"runs\replay", r"runs\new", r"runs\tests", r"runs\first"])
def test_a_backslash_that_became_an_escape_is_named(tmp_path, monkeypatch, pems, option, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "replay.toml").write_text(f'{option} = "{path}"')
    others = {"tls_cert": pems["server"]["cert"], "tls_key": pems["server"]["key"]}
    others.pop(option, None)
    with pytest.raises(InvalidInput, match=f"{option.replace('_', '.')}.*starts an escape"):
        Server(port=0, config="replay.toml", **others)
    assert os.listdir() == ["replay.toml"]


def test_a_data_dir_from_a_script_with_windows_line_ends_is_refused():
    with pytest.raises(InvalidInput, match=r"APEX_REPLAY_DATA_DIR.*Windows line ends"):
        load({}, {"APEX_REPLAY_DATA_DIR": "replay\r"})


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name")
def test_a_data_dir_that_exists_may_have_a_control_character(tmp_path):
    (folder := tmp_path / "runs\replay").mkdir()
    assert load({"data_dir": folder}, {}).service.data_dir == folder


def test_a_point_that_may_separate_thousands_is_refused_only_in_a_count(tmp_path):
    (file := tmp_path / "replay.toml").write_text("alpha = 1.000\ncapacity = 500.0")
    assert (table({"config": file})["alpha"], table({"config": file})["capacity"]) == (1, 500)
    file.write_text("capacity = 500.000")
    with pytest.raises(InvalidInput, match=r"capacity \(in .*\) is '500.000'.*as in 500000"):
        table({"config": file})


HUGE_FILES = {
    "arrays": ("capacity = " + "[" * 5000 + "]" * 5000, "nested more than 32 deep"),
    "inline tables": ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "nested more than 32 deep"),
    "a dotted key": ("a" + ".a" * 400_000 + " = 1", "nested more than 32 deep"),
    "a quoted section": ("[a" + ' . "\\"." .\'b\'' * 50_000 + "]", "nested more than 32 deep"),
    "both": ("peers = " + f"{{a{'.a' * 30} = " * 100 + "1" + "}" * 100, "nested more than 32"),
    "an integer": ("capacity = " + "9" * 5000, "thousands of digits"),
    "a hex integer": ("min_size = 0x" + "f" * 5000, "thousands of digits"),
    "one in a list": ("peers = [0x" + "f" * 5000 + "]", "thousands of digits"),
    "spaces": ("capacity = " + " " * 900_000 + "=", "is not TOML"),
    "a name": ("a" * 100_000 + " = 1", "is not an option"),
    "comments": ("# a note\n" * 200_000, "larger than 1,000,000 bytes"),
}


@pytest.mark.parametrize("kind", HUGE_FILES)
def test_a_huge_config_file_gets_a_short_refusal_at_a_start_and_at_a_reload(tmp_path, kind):
    text, message = HUGE_FILES[kind]
    (file := tmp_path / "replay.toml").write_text("alpha = 1\n")
    options = load({"config": file}, {})
    file.write_text(text)
    for attempt in (
        lambda: load({"config": file}, {}),
        lambda: changing.with_file(options, config_file.read_text(file)),
    ):
        with pytest.raises(InvalidInput, match=message) as caught:
            attempt()
        assert len(str(caught.value)) < 1000


@pytest.mark.skipif(os.name == "nt", reason="it needs /dev/zero")
@pytest.mark.parametrize("option", ["config", "token_file"])
def test_an_endless_file_is_refused(option):
    with pytest.raises(InvalidInput, match="/dev/zero is larger than"):
        Server(port=0, **{option: "/dev/zero"})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names do not follow the locale")
def test_a_path_that_an_ascii_locale_cannot_spell_is_refused_by_name(tmp_path, pems):
    script = f"""if True:
        import functools, apex_replay as ar
        from apex_replay_server import Local, Server, reshard, verify
        cert, key = {list(map(str, pems["server"].values()))}
        tls = functools.partial(Server, port=0, tls_cert=cert, tls_key=key)
        calls = [(Local, "data_dir"), (verify, "data_dir")]
        calls += [(functools.partial(reshard, ".", shards=2), "new_dir")]
        options = "data_dir config token_file tls_cert tls_key tls_client_ca".split()
        for call, option in calls + [(tls, option) for option in options]:
            try:
                call(**{{option: "caf\\xe9"}})
            except ar.InvalidInput as error:
                print(ascii(error))
    """
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=ascii_locale)
    assert output.count(b"set PYTHONUTF8=1") == 9
    assert os.listdir(tmp_path) == []
    # A name from the command line is the same bytes in any locale.
    (tmp_path / "cl\xe9").write_text("secret")
    flags = ["--port", 0, "--data-dir", "caf\xe9", "--token-file", "cl\xe9"]
    with running([*COMMAND, "serve", *flags], cwd=tmp_path, env=ascii_locale) as service:
        assert service.stdout.readline().startswith("listening on")
        service.terminate()
        assert service.wait(30) == 0
    assert (tmp_path / "caf\xe9" / "shard-0-of-1").is_dir()


def test_the_options_of_leaving_come_from_variables_and_files(tmp_path):
    (config := tmp_path / "replay.toml").write_text('writable = ["policy", "extras.latent"]\n')
    own = {f"APEX_REPLAY_{name}": "1" for name in ("DEVICE", "SERVICE", "TABLE")}
    environment = own | {"APEX_REPLAY_EVICT": "Reservoir", "APEX_REPLAY_MAX_USES": "2"}
    table = load({"config": config, "capacity": 100}, environment).tables["replay"].resolved()
    assert (table["evict"], table["max_uses"], table["hard_capacity"]) == ("reservoir", 2, 100)
    assert table["writable"] == ["extras.latent", "policy"]
    as_flag = load({"writable": "policy, extras.latent,"}, {}).tables["replay"]
    assert as_flag.writable == table["writable"]
    with pytest.raises(InvalidInput, match="Did you mean APEX_REPLAY_WRITABLE"):
        load({}, {"APEX_REPLAY_WRITEABLE": "policy"})
