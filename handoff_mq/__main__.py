from handoff_mq.cli import main

main()
