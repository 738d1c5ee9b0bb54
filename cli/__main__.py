from pathgcn.cli.main import main

main(prog_name="pathgcn")
