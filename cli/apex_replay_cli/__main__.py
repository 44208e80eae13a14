from apex_replay_cli.main import main

main()
