"""A hook that posts its event to a Slack-style webhook, whose address is in SLACK_WEBHOOK_URL."""

import html
import json
import os
import socket
import sys
import urllib.request

code = os.environ["CKPTD_CODE"] or os.environ["CKPTD_EVENT"]
path = os.environ["CKPTD_CHECKPOINT"] or os.environ["CKPTD_RUN"]
text = f"{code} on {socket.gethostname()}: {path}: {os.environ['CKPTD_MESSAGE']}"
# Slack would read a run called <!channel> as a call to everyone.
body = json.dumps({"text": html.escape(text, quote=False), "mrkdwn": False}).encode()
request = urllib.request.Request(os.environ["SLACK_WEBHOOK_URL"], body, {"Content-Type": "application/json"})
try:
    urllib.request.urlopen(request, timeout=30).close()
except OSError as error:
    sys.exit(f"the webhook failed: {error}")
