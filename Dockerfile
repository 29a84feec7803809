FROM python:3.14-slim

RUN useradd --create-home --uid 1000 uapforge \
    && install -d -o uapforge /data/home /data/store
COPY pyproject.toml README.md LICENSE /source/
COPY uapforge /source/uapforge
# PyPI's Linux build of torch brings its CUDA libraries, so one image serves CPUs and GPUs.
RUN pip install --no-cache-dir "/source[service,onnx,huggingface,s3]"

USER uapforge
WORKDIR /data/home
ENV UAPFORGE_HOME=/data/home HF_HOME=/data/home/huggingface TORCH_HOME=/data/home/torch
EXPOSE 8000
ENTRYPOINT ["uapforge"]
CMD ["serve", "--host", "0.0.0.0"]
