"""SIGTERM and Ctrl-C, with requests in flight or workers still starting."""

import os
import re
import signal
import time
from http.client import HTTPConnection

import psutil
import pytest
from benchmarks.stack import is_listening

BODY = b'{"nodes": [0, 1]}'


def begin(connection, key):
    """A request that the server has begun to read, and whose body is still to come."""
    connection.putrequest("POST", "/v1/models/digits/predict")
    headers = {"Authorization": f"Bearer {key}", "Content-Length": len(BODY), "Expect": "100-continue"}
    for header in headers.items():
        connection.putheader(*header)
    connection.endheaders()
    assert connection.sock.recv(4096).startswith(b"HTTP/1.1 100")


def finish(connection):
    connection.send(BODY)
    reply = connection.getresponse()
    return reply.status, b"labels" in reply.read()


def serving_processes(server):
    parent = psutil.Process(server.process.pid)
    return [
        process
        for process in [parent, *parent.children()]
        if any(each.raddr and each.laddr.port == server.port for each in process.net_connections())
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_answers_what_is_in_flight_and_takes_no_more(launch, victim, store, wait_for, workers):
    flags = "--model", victim, "--redis", store.url
    server, other = launch(*flags, "--workers", workers), launch(*flags)
    key = other.new_key()
    connections = [HTTPConnection("127.0.0.1", server.port, timeout=90) for _ in range(workers)]
    for connection in connections:  # one to each worker: those that have theirs are paused
        for process in (busy := serving_processes(server)):
            process.suspend()
        begin(connection, key)
        for process in busy:
            process.resume()
        assert finish(connection) == (200, True)
    assert len(serving_processes(server)) == workers
    summed = re.search(r'gmlaas_queries_total{model="digits"} (.+)', server.admin.get("/metrics").text)
    assert float(summed[1]) == 2 * workers

    for connection in connections:
        begin(connection, key)
    server.signal(signal.SIGTERM)
    wait_for(lambda: not is_listening(server.port), seconds=15)  # the server waits 20 s for the bodies
    assert all(finish(connection) == (200, True) for connection in connections)
    assert server.wait() in (0, -signal.SIGTERM) and "Traceback" not in server.log
    assert other.client(key).spent() == 4 * workers


@pytest.mark.parametrize(
    ("send", "number", "delay"),
    [(os.killpg, signal.SIGINT, 0), (os.killpg, signal.SIGINT, 0.8), (os.kill, signal.SIGTERM, 0.8)],
    ids=["Ctrl-C at once", "Ctrl-C in a health check", "SIGTERM in a health check"],
)
def test_it_stops_quietly_while_its_workers_start(launch, victim, store, wait_for, send, number, delay):
    server = launch("--model", victim, "--redis", store.url, "--workers", 2)
    parent = psutil.Process(server.process.pid)
    workers = wait_for(
        lambda: (
            len(found := [each for each in parent.children() if "spawn_main" in str(each.cmdline())]) == 2
            and found
        )
    )
    time.sleep(delay)
    send(parent.pid, number)
    server.process.join(45)  # a health check gives up after 60 s
    assert server.process.exitcode == 0 and "Traceback" not in server.log
    assert not any(worker.is_running() for worker in workers)
