import pytest
from ratings import RatingsError, load_ratings, read_file

CSV = "userId,movieId,rating,timestamp\n7,1193,5.0,978300760\n2,1000,3.0,978302109\n"
DAT = "7::1193::5::978300760\n2::1000::3::978302109\n"
SAME = {
    "ratings.csv": CSV,
    "ratings.dat": DAT,
    "u.data": DAT.replace("::", "\t"),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "a hint for excel": "sep=;\n" + CSV.replace(",", ";"),
    "quoted": '"userId","movieId","rating"\n"7","1193","5,0"\n"2","1000","3,0"\n',
    "split at each colon": DAT.replace(":", ","),
    "a title and empty rows": "Films, rated,,\n,,,\n" + CSV.replace("760\n", "760\n,,,\n\n") + "\n",
    "times reformatted": CSV.replace("978300760", "9.78E+08").replace("978302109", "31/12/2000 22:35"),
    "columns moved and renamed": ",Rating,Title,Movie ID,User ID\n0,5,Am\xe9lie,1193,7\n1,3,,1000,2\n".encode("cp1252"),
    "spaces": CSV.replace(",", " , "),
    "trailing separators": CSV.replace("\n", ",,\n"),
}
WRONG = {
    "line 3: the rating is 'n/a'": CSV.replace("3.0", "n/a"),
    "line 3: the rating is '30'": CSV.replace("3.0", "30"),
    "line 2: the rating is '04-May'": CSV.replace("5.0", "04-May"),
    "line 3: the film is '1.000', but must be a whole number without thousands": CSV.replace("1000", "1.000"),
    "line 4: the film is ''": DAT + "\n9\n",
    "line 1: the user is 'n/a'": DAT.replace("7::", "n/a::", 1),
    "line 1: found 5 fields": "0,7,1193,5,978300760\n",
    "has headings, but no ratings": CSV.splitlines()[0],
    "does not start with ratings": "",
    "archive or a workbook": b"PK\x03\x04",
}


def write(folder, content):
    path = folder / "ratings"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("form", SAME)
def test_every_form_of_a_file_gives_the_same_ratings(form, tmp_path):
    table = read_file(write(tmp_path, SAME[form]))
    assert table.to_dict("list") == {"user": [7, 2], "film": [1193, 1000], "rating": [5, 3]}


def test_half_stars_survive_a_decimal_comma(tmp_path):
    assert read_file(write(tmp_path, "1;2;0,5;9\n1;3;4,50;9\n"))["rating"].tolist() == [0.5, 4.5]


@pytest.mark.parametrize("message", WRONG)
def test_what_cannot_be_read_is_refused_with_its_line_and_cause(message, tmp_path):
    with pytest.raises(RatingsError, match=message):
        read_file(write(tmp_path, WRONG[message]))


def test_ids_become_rows_without_gaps(tmp_path):
    ratings = load_ratings(write(tmp_path, CSV))
    assert (ratings.user.tolist(), ratings.film.tolist(), ratings.user_count) == ([1, 0], [1, 0], 2)
    assert ratings.titles == ["film 1000", "film 1193"]
