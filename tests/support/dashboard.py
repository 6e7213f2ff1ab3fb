"""Reading and steering the dashboard in a browser."""

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


def curves(page, chart, up_to):
    """What a chart draws, by name, once it has reached round `up_to`."""
    lines = f"document.getElementById('{chart}').data"
    page.wait_for_function(f"() => {lines}?.at(-1).x.at(-1) === {up_to}")
    return {
        name: dict(zip(x, y, strict=True))
        for name, x, y in page.evaluate(f"() => {lines}.map(line => [line.name, line.x, line.y])")
    }


def ringed(page, chart):
    """The note on each round whose overall figure is drawn as lacking a site."""
    line = page.evaluate(f"() => document.getElementById('{chart}').data.at(-1)")
    points = zip(line["x"], line["customdata"], line["marker"]["line"]["width"], strict=True)
    return {round: note for round, note, ring in points if ring}


def tile(page, label):
    return page.locator("#tiles > div").filter(has=page.get_by_text(label, exact=True))


def remember_token(page, token):
    page.evaluate("token => sessionStorage.setItem('localsgd-token', token)", token)
