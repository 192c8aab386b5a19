"""The API: `uvicorn workers.api:app`. A real one would check who is asking, in each route."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from sqlalchemy import Column, MetaData, Table, Text, create_engine

from handoff_mq import Handoff
from handoff_mq.integrations.sse import EventStream
from workers.channels import STORE, Ticket, tickets

database, schema = create_engine(STORE), MetaData()
rows = Table("tickets", schema, Column("id", Text, primary_key=True), Column("email", Text))


class Answer(BaseModel):
    name: str
    approved: bool


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    schema.create_all(database)
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/", response_class=HTMLResponse)
def page() -> str:
    return files("workers").joinpath("page.html").read_text("utf-8")


@app.post("/tickets", status_code=201)
def open_ticket(ticket: Ticket) -> dict[str, str]:
    """The row and the handoff commit together, or neither does."""
    ticket_id = uuid.uuid4().hex
    with database.begin() as connection:
        connection.execute(rows.insert().values(id=ticket_id, email=ticket.email))
        tickets.send_sync(ticket, key=ticket_id, tx=connection)
    return {"id": ticket_id}


@app.get("/tickets/{ticket_id}/events")
def events(ticket_id: str) -> EventStream:
    return EventStream(_handoff(ticket_id))


@app.get("/tickets/{ticket_id}/approvals")
def approvals(ticket_id: str) -> list[dict[str, Any]]:
    return [{"name": w.name, "prompt": w.prompt} for w in _handoff(ticket_id).waits_sync()]


@app.post("/tickets/{ticket_id}/approvals", status_code=204)
def approve(ticket_id: str, answer: Answer) -> None:
    handoff = _handoff(ticket_id)
    is_open = answer.name in [wait.name for wait in handoff.waits_sync()]
    if not (is_open and handoff.signal_sync(answer.name, answer.approved)):
        raise HTTPException(409, "No such approval is open.")


def _handoff(ticket_id: str) -> Handoff[str]:
    with database.connect() as connection:
        if connection.execute(rows.select().where(rows.c.id == ticket_id)).first() is None:
            raise HTTPException(404, "There is no such ticket.")
    return tickets.handoff(ticket_id)
