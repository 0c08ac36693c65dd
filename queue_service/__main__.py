from queue_service.cli import main

main()
