# Built from the repository's root.
FROM python:3.13-slim
COPY pyproject.toml README.md /src/
COPY handoff_mq /src/handoff_mq
COPY workers/requirements.txt /src/
RUN pip install --no-cache-dir "/src[postgres,pydantic-ai,s3,speed,sse]" -r /src/requirements.txt
WORKDIR /app
COPY workers workers
ENV PYTHONUNBUFFERED=1
USER nobody
