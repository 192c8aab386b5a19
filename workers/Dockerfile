# Built from the repository's root.
FROM python:3.13-slim
COPY pyproject.toml README.md /src/
COPY handoff_mq /src/handoff_mq
RUN pip install --no-cache-dir "/src[postgres,s3,speed]"
WORKDIR /app
COPY workers workers
ENV PYTHONUNBUFFERED=1
USER nobody
