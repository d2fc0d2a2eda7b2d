from milvus_queue.cli import main

main(prog_name="milvus-queue")
