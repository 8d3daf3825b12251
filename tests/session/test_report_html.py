from html.parser import HTMLParser

from shuttle.jobs import AttemptRecord, Report


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.source = report._repr_html_()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.titles += [value for name, value in attrs if name == "title"]

    def handle_data(self, data):
        self.text += data


def attempt(task, worker="w", outcome="successful", reason=""):
    return AttemptRecord("sort", "sort", task, worker, task, task + 1, outcome, reason)


def test_names_stay_text():
    name = '"><img src=x>&amp;'
    page = Page(Report(notes=(name + "\udcff",), attempts=(attempt(0, name, "failed", name),)))
    assert "img" not in page.tags
    assert page.text.count(name) == 2
    assert page.titles == [f"sort 0: failed, 1.000 s ({name})"]
    assert b"\\udcff" in page.source.encode()


def test_a_huge_job_stays_small_and_shows_its_one_failure():
    attempts = [attempt(task, f"w{task % 1000}") for task in range(100_000)]
    attempts.append(attempt(50_000, "w999", "failed", "the disk is full"))
    page = Page(Report(attempts=tuple(attempts)))
    assert len(page.source) < 300_000
    assert "w999" in page.text
    assert "968 other workers" in page.text
    assert any("the disk is full" in title for title in page.titles)
