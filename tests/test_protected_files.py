"""Descriptors of the files that the enclave serves: their positions, copies and numbers."""

import resource


def test_a_position_is_shared_with_a_child(project):
    project.write({"lines": "check!\npay\n"})
    project.sign(trusted=["lines"])
    script = """
        fd = os.open("lines", os.O_RDONLY)
        if os.fork() == 0:
            os._exit(len(os.read(fd, 1)))
        os.wait(), print(os.read(fd, 99))
    """
    assert project.output(script) == "b'heck!\\npay\\n'\n"


def test_a_copy_into_a_file_of_the_enclaves_stays_inside(project, ratel_test_build):
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"])
    script = """
        import shutil
        write("data/nonce", "TOP" + "secret".upper())
        shutil.copyfile("data/nonce", "/dev/attestation/user_report_data")
        print(open("/dev/attestation/report", "rb").read()[320:329].lower())
    """
    env = {"RATEL_TEST_HOST": "seek=" + b"TOPSECRET".hex()}
    assert project.output(script, env=env) == "b'topsecret'\n"


def test_children_with_pipes_use_up_no_descriptors(project):
    project.sign()
    script = """
        import subprocess
        print({subprocess.check_output(["env", "-i", "A=b"]) for _ in range(24)})
    """
    ratel = [project.ratel, "run", "app.img", *project.script(script)]
    result = project.run_anything(["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *ratel])
    assert result.stdout == "{b'A=b\\n'}\n", result


def lower_the_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_pipes_files_and_spawns_take_none_of_ratels_descriptors(project):
    project.write({"trusted": "x"})
    (project / "data").mkdir()
    project.sign(trusted=["trusted"], encrypted=["data"])
    script = """
        import subprocess
        held = [os.pipe() for _ in range(40)]
        held += [os.open("trusted", os.O_RDONLY) for _ in range(40)]
        held += [os.open(f"data/{it}", os.O_RDWR | os.O_CREAT) for it in range(40)]
        if os.fork() == 0:
            os._exit(os.write(held[0][1], os.read(held[40], 1)))
        print(os.wait()[1] >> 8, os.read(held[0][0], 1), os.read(held[40], 1))
        outputs = [subprocess.run(["head", "trusted"], capture_output=True) for _ in range(30)]
        print({it.stdout for it in outputs})
    """
    result = project.run(script, preexec_fn=lower_the_limit)
    assert (result.stdout, result.stderr) == ("1 b'x' b''\n{b'x'}\n", "")


def test_a_copy_into_report_data_is_attested(project):
    (project / "data").mkdir()
    project.sign(encrypted=["data"])
    script = """
        write("data/nonce", "a nonce")
        target = os.open("/dev/attestation/user_report_data", os.O_WRONLY)
        print(os.sendfile(target, os.open("data/nonce", os.O_RDONLY), None, 100))
        os.close(target)
        print(open("/dev/attestation/report", "rb").read()[320:328])
    """
    assert project.run(script).stdout == "7\nb'a nonce\\x00'\n"
