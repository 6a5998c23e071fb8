from jetstream_ingest.cli import main

main()
