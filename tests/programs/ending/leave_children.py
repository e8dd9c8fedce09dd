import subprocess

subprocess.Popen(["sh", "-c", "sleep 1.2; echo uploaded"], start_new_session=True)
print("pid", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
