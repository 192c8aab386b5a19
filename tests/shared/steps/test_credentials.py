import httpx
import pytest
import requests

from handoff_mq import Reject
from tests.support import raw
from tests.support.waiting import failure

SECRET = "made" + "Up1234567"
TEXTS = [
    f"for url 'https://api.invalid/v1?city=oslo&appid={SECRET}'",
    f"Max retries exceeded with url: /v1/forecast?k={SECRET} (Caused by a timeout)",
    f"cannot reach postgresql://app:p@{SECRET}@db.invalid/shop",
    f"cannot reach redis://:{SECRET}@cache.invalid",
    f"POST https://hooks.slack.com/services/T0/B0/{SECRET} failed",
    f"POST https://api.telegram.org/bot12:{SECRET}/sendMessage failed",
    f"sent\nAuthorization: Token {SECRET}\nAccept: */*",
    f"sent\nCookie: theme=dark; session={SECRET}",
    repr({"Authorization": f"Custom {SECRET}"}),
    repr([(b"x-api-key", SECRET.encode())]),
    repr(f'{{"client_secret": "{SECRET}"}}'),
    f"Illegal header value b'Bearer {SECRET}\\n'",
    f"host=db password={SECRET} dbname=shop",
    f"x-goog-api-key: {SECRET}",
    f"Incorrect key provided: sk-{SECRET}",
]


async def test_no_credential_reaches_a_dead_letter_a_notice_or_a_log(mq, caplog):
    caplog.set_level("DEBUG", "handoff_mq")
    notices, seen = mq.channel("notices"), []
    notices.consumer(seen.append)

    @(jobs := mq.channel("jobs")).consumer(max_attempts=2, backoff=0, on_dead=notices)
    async def fail(number):
        raise ExceptionGroup("both", [KeyError(number), ValueError(TEXTS[number])])

    @mq.sink("out", max_attempts=1)
    async def out(number):
        raise Reject("refused") from ValueError(TEXTS[number])

    for number in range(len(TEXTS)):
        await jobs.send(number), await out.send(number)
    await mq.drain()
    assert len(await mq.admin.dead_letters()) == 2 * len(seen) == 2 * len(TEXTS)
    assert SECRET not in repr(seen) + caplog.text
    assert SECRET.encode() not in await raw.everything(mq)


@pytest.mark.parametrize("library", ["httpx", "requests"])
async def test_a_failed_request_still_says_where_it_went(mq, library):
    url = f"https://me:{SECRET}@weather.invalid/oslo?key={SECRET}"

    def forecast():
        response = httpx.Response(503, request=httpx.Request("GET", url))
        if library == "requests":
            response = requests.Response()
            response.status_code, response.url = 503, url
            response.request = requests.Request("GET", url).prepare()
        response.raise_for_status()

    @(jobs := mq.channel("jobs")).consumer(max_attempts=1)
    async def report(_, ctx):
        await ctx.step("forecast", forecast)

    handoff = await jobs.send(1)
    await mq.drain()
    assert "weather.invalid/oslo" in (await failure(handoff)).detail
    assert SECRET.encode() not in await raw.everything(mq)


async def test_words_about_credentials_are_kept(mq):
    said = "invalid token: expired; is a/b right? basic authentication needs max_tokens=100000"

    @(jobs := mq.channel("jobs")).consumer
    async def refuse(_):
        raise Reject(said)

    handoff = await jobs.send(1)
    await mq.drain()
    assert said in (await failure(handoff)).detail
