"""Debian's Chromium, kept off the network."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@asynccontextmanager
async def page_in(chromium):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield await browser.new_page(viewport={"width": 1200, "height": 640})
        await browser.close()
