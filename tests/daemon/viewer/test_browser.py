"""The page, used in a headless Chromium as a person would use it."""

import io
import re
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from scripts.browser import chromium
from tests.daemon.viewer import samples
from tests.daemon.viewer.samples import MARKUP, RED, VOLUME
from tests.support.mounts import wait_for

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def tab(viewer):
    with chromium() as browser:
        permissions = ["clipboard-read", "clipboard-write"]
        tab = browser.new_page(viewport={"width": 1000, "height": 600}, permissions=permissions)
        tab.faults = []
        tab.on("pageerror", lambda error: tab.faults.append(error.stack))
        tab.on("console", lambda line: "Policy" in line.text and tab.faults.append(line.text))
        ours = (viewer.address, "blob:", "data:")
        tab.on("request", lambda sent: sent.url.startswith(ours) or tab.faults.append(sent.url))
        yield tab


@pytest.fixture
def page(tab, viewer):
    tab.faults.clear()
    tab.visit = lambda place: (tab.goto(f"{viewer.address}#/{place}"), settle(tab))
    yield tab
    assert not tab.faults


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def expect_path(page, path):
    expect(page.locator("#path")).to_have_value(path)
    settle(page)


def colour_at(picture, x, y):
    """Of a picture of 80 by 60, as it is on the screen."""
    pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB"))
    return tuple(pixels[len(pixels) * y // 60, pixels.shape[1] * x // 80].tolist())


def canvas_levels(page):
    url = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(b64decode(url.partition(",")[2]))))[..., 0]


def test_browsing_by_keyboard(page, viewer):
    page.goto(viewer.address)
    page.get_by_role("link", name="many").press("Enter")
    expect(page.locator("a.entry")).to_have_count(200)
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("230 names")
    for key in "ArrowDown", "ArrowDown", "Enter":
        page.keyboard.press(key)
    expect_path(page, "many/201")
    page.keyboard.press("c")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"{viewer.root}/many/201"
    page.go_back()
    expect(page.locator("a.entry")).to_have_count(30)
    page.keyboard.press("u")
    page.get_by_role("link", name="photos").click()
    expect_path(page, "photos@/slice=0:24")


def test_names_and_text_stay_text(page):
    for number, name in enumerate(samples.ODD_NAMES):
        page.visit("names")
        page.locator("a.entry").nth(sorted(samples.ODD_NAMES).index(name)).click()
        expect(page.locator(".sheet")).to_have_text(f"text {number}")
        assert page.locator("#injected").count() == 0
    page.visit("files/page.html")
    expect(page.locator(".sheet")).to_have_text(samples.SCRIPT)
    page.visit("files/drawing.svg")
    expect(page.locator("img")).to_have_js_property("naturalWidth", 9)
    assert page.locator("[ran]").count() == 0


def test_errors_are_sentences(page):
    for place, words in {
        "nothing": "nothing: no such file or folder",
        "vol.zarr@/slice=99": "bad view slice=99",
        "files/broken.safetensors?enter": "broken.safetensors: ",
        "files/bomb.png": "over the limit",
        "torn.zarr@": "torn.zarr/c/1/0/0",
        "photos@?start=24": "records/25/image.png: it is no picture",
    }.items():
        page.visit(place)
        expect(page.get_by_role("alert")).to_contain_text(words)


def test_records_with_masks_and_boxes(page):
    page.visit("photos@/slice=3:5")
    card = page.locator(".card").first
    expect(card.locator("dd")).to_have_text([str(2**62 + 3), "1 shape", MARKUP])
    expect(card.locator("polygon")).to_have_attribute("points", "10,20 35,20 35,50 10,50")
    expect(card.locator("text")).to_have_text("<i>cat 3")
    expect(card.locator(".masks image")).to_have_count(1)
    picture = card.locator(".picture")
    assert colour_at(picture, 4, 55) == RED != colour_at(picture, 70, 55)
    page.keyboard.press("m")
    assert colour_at(picture, 70, 55) == RED
    page.get_by_label("What the four numbers").select_option("xyxy")
    expect(card.locator("polygon")).to_have_attribute("points", "10,20 25,20 25,30 10,30")
    page.get_by_label("Boxes").uncheck()
    page.reload()
    expect(card.locator("polygon")).to_have_attribute("points", "10,20 25,20 25,30 10,30")
    expect(card.locator("polygon")).to_be_hidden()


def test_one_record_and_zoom(page):
    page.visit("photos@/slice=:4")
    for key in "ArrowRight", "ArrowRight", "Enter":
        page.keyboard.press(key)
    expect_path(page, "photos@/slice=:4/records/1")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".stage text")).to_have_text("<i>cat 2")
    page.keyboard.press("+")
    expect(page.locator(".stage svg")).to_have_attribute("viewBox", re.compile(r"13.3\S* \S+ 53.3"))
    page.keyboard.press("Escape")
    expect(page.locator("#record-2")).to_be_focused()
    expect_path(page, "photos@/slice=:4")


def test_the_ways_of_writing_boxes(page):
    page.visit("files")
    script = """async (record) => {
        const { shapesIn, outline } = await import("./shapes.js");
        const cells = Object.entries(record).map(
            ([column, value]) => ({ column, kind: "json", text: JSON.stringify(value) }));
        return shapesIn(cells).map((shape) => outline(shape, null, 100, 200));
    }"""
    box = {"points": [[10, 50], [50, 50], [50, 100], [10, 100]], "closed": True, "label": 7}
    sides = {"xmin": [0.1], "ymin": [0.25], "xmax": [0.5], "ymax": [0.5], "label": [7]}
    for record in (
        {"box": {"x": 10, "y": 50, "width": 40, "height": 50, "label": 7}},
        {"annotations": [{"bbox": [10, 50, 40, 50], "category_id": 7}]},
        {"boxes_xyxy": [[10, 50, 50, 100]], "labels": [7]},
        {f"image/object/bbox/{name}": values for name, values in sides.items()},
        {"outline": box},
    ):
        assert page.evaluate(script, record) == [box]
    assert page.evaluate(script, {"quaternion": [1, 2, 3, 4], "boxer": [1, 2, 3, 4]}) == []


def test_run_length_masks_and_labels_in_text_columns(page):
    page.visit("coco@")
    expect(page.locator(".masks path")).to_have_count(4)
    expect(page.locator(".card text")).to_have_text(["cat"] * 5)
    script = """path => Array.from({ length: 4800 }, (_, at) =>
        path.isPointInFill(new DOMPoint((at % 80) + 0.5, Math.floor(at / 80) + 0.5)))"""
    wanted = [samples.blot()] * 3 + [np.indices((60, 80))[0] % 2 == 1]
    for path, values in zip(page.locator(".masks path").all(), wanted, strict=True):
        np.testing.assert_array_equal(np.reshape(path.evaluate(script), (60, 80)), values)
    picture = page.locator(".picture").first
    assert colour_at(picture, 4, 55) == RED != colour_at(picture, 45, 55)
    page.get_by_label("Masks", exact=True).uncheck()
    assert colour_at(picture, 45, 55) == RED


def test_sound_video_and_arrays(page):
    page.visit("media@")
    bars = page.locator(".wave path").get_attribute("d")
    heights = [float(height) for height in re.findall(r"V([\d.]+)", bars)]
    assert max(heights[:48]) < 0.05 < 0.7 < min(heights[52:])
    page.locator(".wave").click()
    assert page.locator("audio").evaluate("a => a.currentTime") == pytest.approx(1, abs=0.05)
    video = page.locator("video")
    expect(video).to_have_js_property("duration", 4)
    seek = "v => new Promise(done => { v.onseeked = () => done(v.currentTime); v.currentTime = 3 })"
    assert video.evaluate(seek) == 3
    depth, frame = page.locator(".picture").all()
    expect(page.locator(".picture svg")).to_have_count(2)
    assert colour_at(depth, 2, 30)[0] < 20 < 235 < colour_at(depth, 78, 30)[0]
    assert colour_at(frame, 40, 30) == pytest.approx(samples.BLUE, abs=3)
    page.locator(".title").click()
    expect(page.locator("dialog.record")).to_contain_text("the first 64 of 70 items")


def test_a_hundred_million_records(page):
    page.visit("huge@")
    page.get_by_label("Last page").click()
    expect_path(page, "huge@/slice=99999984:100000000")
    page.get_by_label("Start at").fill("50,000,000")
    page.keyboard.press("Enter")
    expect(page.locator(".title").first).to_have_text("50,000,000")
    page.locator("#path").fill("huge@/shard=1,8")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("12,500,000 records")


def test_a_slice_is_what_its_path_holds(page, viewer):
    page.visit("vol.zarr@")
    expect(page.locator("#path")).to_have_value(re.compile("window="))
    held = []
    page.route("**/plane/**", lambda route: held.append(route), times=1)
    page.get_by_label("z", exact=True).press("ArrowLeft")
    page.get_by_label("Low", exact=True).fill("9000")
    page.keyboard.press("Enter")
    page.get_by_label("High", exact=True).fill("12001")
    wait_for(lambda: page.evaluate("true") and held, "the request")  # Handlers run during calls.
    held[0].continue_()  # A slice that arrives now must not overwrite what has been typed.
    settle(page)
    page.keyboard.press("Enter")
    expect_path(page, path := "vol.zarr@/slice=3/window=9000,12001/data.png")
    expected = np.rint((VOLUME[3] - 9000.0) / 3001 * 255).clip(0, 255)
    np.testing.assert_array_equal(canvas_levels(page), expected)
    stored = Image.open(io.BytesIO(viewer.get(f"files/{path}").body))
    np.testing.assert_array_equal(stored, expected)
    page.locator("canvas").hover()
    x, y, value = map(int, re.findall(r"\d+", page.locator(".readout").inner_text()))
    assert VOLUME[3, y, x] == value

    page.get_by_label("Across").select_option("z")
    page.wait_for_url(re.compile("axes=0,1"))
    page.reload()
    expect_path(page, "vol.zarr@/slice=:,:,32/transpose=1,0/window=9000,12001/data.png")
    expected = np.rint((VOLUME[:, :, 32].T - 9000.0) / 3001 * 255).clip(0, 255)
    np.testing.assert_array_equal(canvas_levels(page), expected)


def test_a_petabyte(page):
    page.visit("petabyte.zarr@?span=256&window=0,14")
    page.get_by_label("Index on x").fill("1048575")
    page.get_by_label("Index on x").blur()
    for key in "n", "ArrowUp", "+":
        page.keyboard.press(key)
    expect_path(page, "petabyte.zarr@/slice=513,524160:524288,1048384:1048512/window=0,14/data.png")
    np.testing.assert_array_equal(canvas_levels(page), np.full((128, 128), 128))


def test_scales(page):
    page.visit("levels.zarr@?window=0,255")
    expect_path(page, "levels.zarr@/scale=1/slice=2/window=0,255/data.png")
    page.keyboard.press("+")
    expect_path(page, "levels.zarr@/scale=0/slice=2,301:901,301:901/window=0,255/data.png")
    assert canvas_levels(page)[0, 0] == 10
    page.get_by_label("Scale").select_option("1")
    expect_path(page, "levels.zarr@/scale=1/slice=2,150:450,150:450/window=0,255/data.png")
    assert canvas_levels(page)[0, 0] == 11


def test_an_array_of_text(page):
    page.visit("words.npy@")
    expect_path(page, "words.npy@/slice=:1000/data.npy")
    expect(page.locator("h1")).to_have_text("1,200 · <U3 · 14.06 KiB")
    expect(page.locator(".sheet")).to_contain_text("['a' '<b>' 'a'")


def test_a_checkpoint(page):
    page.visit("model.safetensors?enter")
    expect(page.locator("h1")).to_contain_text("211 tensors · 678 parameters")
    page.get_by_label("Next page").click()
    expect(page.locator("tbody tr")).to_have_count(11)
    page.get_by_label("Filter by name").fill("HEAD")
    expect(page.locator("td")).to_have_text(["head/weight", "float16", "6 × 8", "48", "96 bytes"])
    page.get_by_role("link", name="head/weight").click()
    expect_path(page, "model.safetensors@/head/weight/window=0,47/data.png")
    assert canvas_levels(page).shape == (6, 8)


def test_versions(page):
    page.visit("pets@/slice=:2")
    expect(page.locator(".title .faint")).to_have_text([MARKUP, "b"])
    expect(page.locator(".message")).to_have_text(MARKUP)
    expect(page.locator(".masks image")).to_have_count(1)
    expect(page.locator("polygon")).to_have_attribute("points", "1,2 4,2 4,6 1,6")
    expect(page.get_by_role("alert")).to_contain_text("allow-links")
    page.locator("#version").select_option(label="v0 · gold")
    expect_path(page, "pets@/version=v0/slice=:2")
    expect(page.locator(".card dd")).to_have_text(["pet a", "pet b"])


def test_a_diff(page):
    page.visit("pets@")
    page.get_by_label("Compare with").select_option("v0")
    expect(page.locator("h1")).to_have_text("From v0 to v1")
    expect(page.locator(".change .key")).to_have_text([MARKUP, "a", "b"])
    expect(page.locator(".change .badge")).to_have_text(["added", "removed", "changed"])
    expect(page.locator(".marked")).to_have_text(["pet b", "renamed"])
    expect(page.locator(".changed .picture svg")).to_have_count(2)
    pictures = page.locator(".changed .picture").all()
    assert [colour_at(picture, 40, 30) for picture in pictures] == [RED, samples.BLUE]
    page.locator(".removed .title").click()
    expect_path(page, "pets@/version=v0/records/0")
