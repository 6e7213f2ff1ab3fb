FROM python:3.11-slim

# Without GPUs, the index of PyTorch's CPU builds gives an image that is gigabytes smaller.
ARG TORCH_INDEX=
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Dependencies come first, so that a change to the source does not install them again.
WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -c constraints.txt torch
COPY pyproject.toml ./
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt && pip install -c constraints.txt -r requirements.txt
COPY . .
RUN pip install --no-deps .

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home localsgd \
    && install -d -o localsgd /work /sites/alice /sites/bob /sites/carol /sites/dave
USER 10001
WORKDIR /work
ENV PYTHONUNBUFFERED=1
EXPOSE 50051 8000
ENTRYPOINT ["localsgd"]
CMD ["--help"]
