# From the repository's root: docker build -f deploy/Dockerfile -t threadline .
# For your own agents, build on this image, copy them into /app, and put MODULE:APP in the command.
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
COPY js /source/js
RUN pip install --no-cache-dir "/source[postgres]" && useradd threadline && install -d -o threadline /data

USER threadline
WORKDIR /app
ENV THREADLINE_DB=/data/threadline.db THREADLINE_HOST=0.0.0.0 THREADLINE_LOG_FORMAT=json
VOLUME /data
EXPOSE 8440
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8440/readyz')"]
ENTRYPOINT ["threadline"]
CMD ["serve"]
