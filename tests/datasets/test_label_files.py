import numpy as np
import pytest

from lapis_snn.datasets.events.label_files import read_labels, read_trials

HEADER = "class,startTime_usec,endTime_usec\n"
CLEAN = HEADER + "1,100,200\n8,300,400\n8,500,600\n"
TRIALS = "user01_led.aedat\nuser02_fluorescent_led.aedat\n"
SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n,,\n"),
    "spaces": lambda text: " " + text.replace(",", " , ").replace("\n", " \t\n "),
    "semicolons": lambda text: text.replace(",", ";").replace("\n", ";\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "only spaces": lambda text: text.replace(",", "  "),
    "upper case": str.upper,
    "title": lambda text: "DVS Gesture trials, recorded 2017\n" + text,
    "quotes": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "no last newline": str.strip,
    "decimals": lambda text: text.replace("00", "00.0"),
}


def saved(tmp_path, text):
    path = tmp_path / "saved.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, way):
    labels = read_labels(saved(tmp_path, SAVED[way](CLEAN)), 11)
    assert labels == [(0, 100, 200), (7, 300, 400), (7, 500, 600)]
    trials = read_trials(saved(tmp_path, SAVED[way](TRIALS)))
    assert trials == {"user01_led", "user02_fluorescent_led"}


@pytest.mark.parametrize(
    "text",
    [
        "3,100,200",
        "My gestures\n3,100,200",
        "endTime_usec,note,Class,start time (usec)\n200,good,3,100",
        ",class,startTime_usec,endTime_usec\n0,3,100,200",
        "3,100,200\n" + HEADER,
        "# " + HEADER + "3.000e+00 1.000e+02 2.000e+02\n# the end",
    ],
)
def test_columns_go_by_the_header_or_else_by_the_published_order(tmp_path, text):
    assert read_labels(saved(tmp_path, text), 11) == [(2, 100, 200)]


def test_the_real_label_files_read_as_numpy_reads_them(data_root):
    paths = list(data_root.glob("dvs-gesture/*_labels.csv"))
    assert len(paths) == 6
    for path in paths:
        table = np.loadtxt(path, int, delimiter=",", skiprows=1) - [1, 0, 0]
        assert list(map(list, read_labels(path, 11))) == table.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "lists no gestures"),
        (HEADER + "0,1,2", "line 2: classes run from 1 to 11, got 0"),
        (HEADER + "12,1,2", "got 12"),
        (CLEAN[:-3], "line 4: the gesture ends at 6"),
        (CLEAN[:-6], "line 4 is '8,50'"),
        (HEADER + "1,4.89E+07,5.33E+07", "line 2 is .* need plain numbers"),
        (HEADER + "1,48,851,178,53,290,847", "line 2"),
        (HEADER + "1,48.000,53.000", "line 2"),
        ("1,100\n8,300,400", "line 1"),
        (HEADER + "1,,200", "line 2"),
        (CLEAN + "#N/A,700,800", "line 5"),
        ("class,startTime_ms,endTime_ms\n1,1,2", "line 1"),
        (CLEAN.encode("utf-16"), "save it again as UTF-8"),
    ],
)
def test_an_ambiguous_label_file_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"saved.csv.*{message}"):
        read_labels(saved(tmp_path, text), 11)


@pytest.mark.parametrize(
    ("text", "message"), [("Trials\n", "lists no trials"), (TRIALS + "user0", "line 3")]
)
def test_a_broken_trial_list_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"saved.csv.*{message}"):
        read_trials(saved(tmp_path, text))
