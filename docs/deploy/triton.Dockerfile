# NVIDIA's Triton, with Maskwell for the Python back end.
FROM nvcr.io/nvidia/tritonserver:25.08-py3
COPY . /tmp/maskwell
RUN pip install --no-cache-dir --ignore-installed /tmp/maskwell && rm -r /tmp/maskwell
