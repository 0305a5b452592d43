import time

import jwt

SECRET = "a secret that is long enough for HS256"


def token(user, seconds=3600, key=SECRET, algorithm="HS256", headers=None, **claims):
    claims = {"sub": user, "exp": time.time() + seconds} | claims
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm, headers)


def bearer(value):
    return {"authorization": f"Bearer {value}"}
