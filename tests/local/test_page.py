"""The page of `ptlaunch explain --html`, in a real browser."""

import json
import shutil

import pytest

from ptlaunch.cli import explain
from ptlaunch.model import events as e
from ptlaunch.model.finding import Finding
from tests.conftest import unavailable
from tests.lab.browser import Browser
from tests.lab.histories import EPOCH, REAL, Job, large_job
from tests.lab.processes import until

HOSTILE = """</title></style></svg>"'><img src=x onerror="window.ran=1"><script>window.ran=1</script><!--&lt;"""
MEASURE = """(() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0);
  const contrast = (a, b) => (Math.max(light(a), light(b)) + 0.05) / (Math.min(light(a), light(b)) + 0.05);
  const all = selector => [...document.querySelectorAll(selector)];
  const style = getComputedStyle;
  const behind = element => {
    if (element.matches('text.inside')) return style(element.previousElementSibling).fill;
    const colour = style(element).backgroundColor;
    return colour === 'rgba(0, 0, 0, 0)' ? behind(element.parentElement) : colour;
  };
  const ink = element => element instanceof SVGElement ? style(element).fill : style(element).color;
  const texts = all('body *:not(title)').filter(one => [...one.childNodes].some(child => child.data?.trim()));
  const bars = all('.nodes rect');
  const ticks = all('.ruler text').map(one => one.getBoundingClientRect()).filter(box => box.width);
  return {
    page: light(behind(document.body)),
    text: Math.min(...texts.map(one => contrast(ink(one), behind(one)))),
    size: Math.min(...texts.map(one => parseFloat(style(one).fontSize))),
    bars: Math.min(...bars.map(one => contrast(ink(one), behind(one)))),
    colours: new Set(bars.map(ink)).size,
    narrowest: Math.min(...bars.map(one => one.getBoundingClientRect().width)),
    ticks: ticks.length,
    overlaps: ticks.some((box, index) => index && box.left < ticks[index - 1].right),
    overflows: document.documentElement.scrollWidth > innerWidth,
    height: document.documentElement.scrollHeight,
    rows: all('.nodes .label b').map(one => one.textContent),
  };
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        unavailable("the page's tests need chromium")
    browser = Browser(program, tmp_path_factory.mktemp("browser"))
    try:
        browser.attach()
        yield browser
    finally:
        browser.close()


def drawn(page, source):
    assert explain.main(["--html", str(page), str(source)], None) == 0
    return page


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "large.jsonl").write_text("".join(large_job(1000).lines))
    sources = {"small": REAL / "events.jsonl", "large": folder / "large.jsonl", "old": REAL / "1f30203.json"}
    return {name: drawn(folder / f"{name}.html", source) for name, source in sources.items()}


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 400)])
@pytest.mark.parametrize(
    ("name", "colours", "rows"),
    [
        ("small", 4, ["node 0", "node 1"]),
        ("large", 4, ["node 500", "node 3", "node 11", "996 nodes alike", "node 7", "node 500"]),
        ("old", 1, ["bert-master-0", "bert-worker-0"]),
    ],
    ids=["2 nodes", "1000 nodes", "1f30203"],
)
def test_it_is_legible(browser, pages, name, colours, rows, scheme, width):
    browser.open(pages[name], scheme, width)
    seen = browser.evaluate(MEASURE)
    assert seen["page"] > 0.9 if scheme == "light" else seen["page"] < 0.05
    assert seen["text"] >= 4.5 and seen["bars"] >= 3  # WCAG's least contrasts
    assert seen["size"] >= 12 and seen["narrowest"] >= 0.4 and seen["height"] < 2200
    assert seen["ticks"] >= 2 and not seen["overlaps"] and not seen["overflows"]
    assert (seen["colours"], seen["rows"]) == (colours, rows)
    assert not browser.seen("Log.entryAdded")


def test_a_bar_lies_where_its_time_is(browser, tmp_path):
    (tmp_path / "events").write_text("".join(Job(1).start(20, trains_after=30).finish(200).lines))
    browser.open(drawn(tmp_path / "page.html", tmp_path / "events"))
    lane, attempt, training = browser.evaluate(
        "['.nodes line', 'rect.attempt', '.nodes rect.training'].map(css => document.querySelector(css))"
        ".map(one => one.matches('line') ? [0, one.parentNode.clientWidth] : [one.getBBox().x, one.getBBox().width])"
    )
    assert [round(200 * pixels / lane[1]) for pixels in (*attempt, *training)] == [20, 180, 50, 150]


def test_a_hang_is_not_drawn_as_training(browser, tmp_path):
    hang = Finding("collective-stalled", "1 of 2 ranks has waited 20 min", "", host="host-1", began_at=EPOCH + 100)
    (tmp_path / "events").write_text("".join(Job(2).start(0, trains_after=0).finish(400, hang).lines))
    browser.open(drawn(tmp_path / "page.html", tmp_path / "events"))
    widths = "[...document.querySelectorAll('.nodes rect')].map(one => [one.classList[0], one.getAttribute('width')])"
    assert browser.evaluate(widths) == [["training", "25.00%"], ["stalled", "75.00%"]] * 2


def test_a_rows_details_open_by_key_and_by_touch(browser, pages):
    browser.open(pages["small"], width=360)
    shown = lambda: browser.evaluate("document.querySelector('.timeline').innerText")  # noqa: E731
    assert "UTC" in shown() and "attempt 0," not in shown()
    browser.press("Tab", 9)
    browser.press("Enter", 13, text="\r")
    assert "attempt 0," in shown() and "training, " not in shown()
    browser.touch(".nodes rect.training")
    until(lambda: "training, " in shown())


def test_on_a_phone_each_cause_is_in_view_and_a_long_host_name_keeps_its_end(browser, tmp_path):
    host = "a3-megagpu-8g-training-pool-us-central1-a-7f9c2b1e-very-long-name-of-a-node-0417"
    cause = Finding("worker-exception", f"rank 1 (node 1, {host}) raised ValueError", "", host=host)
    job = Job(1).add(0, 1, host).start(10).fail(100, cause).start(110).finish(200)
    (tmp_path / "events").write_text("".join(job.lines))
    browser.open(drawn(tmp_path / "page.html", tmp_path / "events"), width=360)
    cut_off = """[...document.querySelectorAll('td, .label')].filter(one => one.innerText.includes('0417')).map(one => {
      const text = document.createRange(); text.selectNodeContents(one);
      return text.getBoundingClientRect().right > innerWidth;
    })"""
    assert browser.evaluate(cut_off) == [False] * 3


@pytest.mark.quick
def test_text_from_a_job_stays_text(browser, tmp_path):
    def open_with(text):
        finding = Finding(text, text, text, (text, "\u202e\x1b\ud800"), host=text)
        job = Job(0, name=text).add(0, 0, text).start(10).tell(20, e.Found(finding))
        job.tell(30, e.TroubleEnded(text, text)).fail(40, finding, text).start(50).finish(100, finding)
        lines = "".join([*job.lines, *Job(1, at=200).lines]).replace('"slurm"', json.dumps(text))
        source = tmp_path / text.replace("/", "")
        source.write_text(lines)
        browser.open(drawn(tmp_path / "page.html", source))
        return browser.evaluate("[...document.querySelectorAll('*')].map(one => [one.tagName, one.attributes.length])")

    assert open_with("harmless") == open_with(HOSTILE)
    shown = browser.evaluate("document.body.innerText")
    assert shown.count(HOSTILE) >= 10 and "\\u202e\\x1b\\ud800" in shown
    assert browser.evaluate("window.ran") is None
    assert [one["request"]["url"] for one in browser.seen("Network.requestWillBeSent")] == [
        (tmp_path / "page.html").as_uri()
    ]


def test_the_policy_would_stop_markup_that_got_in(browser, pages, tmp_path):
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    smuggled = '<script>window.ran = 1</script><img src="dot.svg"><style>body { display: none }</style></main>'
    (tmp_path / "page.html").write_text(pages["small"].read_text().replace("</main>", smuggled))
    browser.open(tmp_path / "page.html")
    effects = "[window.ran, document.images[0].naturalWidth, getComputedStyle(document.body).display]"
    assert browser.evaluate(effects) == [None, 0, "block"]


def test_from_standard_input_to_a_file_or_standard_output(start, tmp_path):
    shutil.copy(REAL / "report.json", tmp_path / "report.html")
    start("sh", "-c", "ptlaunch explain --html report.html - < report.html").fails(2, "bad-setting", "files to read")
    both = "ptlaunch explain --html new/page.html - < report.html && cat report.html | ptlaunch explain --html - -"
    page = start("sh", "-c", both).succeeds().out
    assert page == (tmp_path / "new/page.html").read_text() and "bert succeeded after 2 restarts" in page
