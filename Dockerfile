FROM python:3.15-slim AS build
WORKDIR /source
COPY requirements.txt .
RUN python -m venv /opt/gearsync && /opt/gearsync/bin/pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml requirements.in README.md LICENSE NOTICE ./
COPY app app
RUN /opt/gearsync/bin/pip install --no-cache-dir --no-deps .

FROM python:3.15-slim
COPY --from=build /opt/gearsync /opt/gearsync
RUN useradd --create-home --uid 10001 gearsync
USER 10001
WORKDIR /home/gearsync
ENV PATH=/opt/gearsync/bin:$PATH HOME=/home/gearsync PORT=8080 PYTHONUNBUFFERED=1
EXPOSE 8080
HEALTHCHECK --interval=30s --timeout=5s --start-period=10s \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:' + os.environ['PORT'], timeout=4)"]
CMD ["gearsync", "serve", "--host", "0.0.0.0"]
